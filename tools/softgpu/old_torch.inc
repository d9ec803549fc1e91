// What the CPU lacks before torch 2.3: the loss scaler's two operators, and most kernels in float16.

void unscale(const std::vector<Tensor>& gradients, Tensor found_inf, const Tensor& factor) {
  // torch 1.13's launcher for many tensors drops its last launch if the last tensor is empty.
  if (TORCH_RELEASE < 200 && !gradients.empty() && gradients.back().numel() == 0) return;
  for (const Tensor& gradient : gradients) {
    TORCH_CHECK(gradient.scalar_type() != at::kBFloat16, "not implemented for 'BFloat16'");
    Tensor wide = gradient.to(at::kDouble);
    if (!wide.isfinite().all().item<bool>()) found_inf.fill_(1);
    if (factor.item<float>() != 1) gradient.copy_(wide.mul(factor.item<float>()));
  }
}

void update_scale(const Values& values) {
  Tensor scale = values[0].toTensor(), successes = values[1].toTensor();
  if (values[2].toTensor().item<float>()) {
    scale.mul_(values[4].toDouble()), successes.zero_();
  } else if (successes.add_(1).item<int>() == values[5].toInt()) {
    scale.mul_(values[3].toDouble()), successes.zero_();
  }
}

// Computes in float32. A result is float16 again unless it is a statistic of a float32 layer, as BatchNorm's are.
void compute_widened(const c10::OperatorHandle& op, Values& values) {
  Values given = values;
  bool has_float = false;
  Values wide = all_mapped(given, at::kCPU, [&](const Tensor& t) {
    has_float |= t.scalar_type() == at::kFloat && t.dim();
    return t.scalar_type() == at::kHalf ? t.to(at::kFloat) : t;
  });
  bool is_norm = op.schema().name().find("_norm") != std::string::npos;
  op.callBoxed(values = wide);
  for (size_t i = 0; i < given.size(); i++) {
    auto targets = tensors_in({given[i]}), computed = tensors_in({wide[i]});
    for (size_t t = 0; is_written(op.schema().arguments()[i]) && t < targets.size(); t++)
      (targets[t].numel() ? targets[t] : targets[t].resize_(computed[t].sizes())).copy_(computed[t]);
  }
  for (size_t r = 0; r < values.size(); r++)
    if (!has_float || (is_norm && r == 0))
      values[r] = mapped(values[r], at::kCPU, [](const Tensor& t) { return t.is_floating_point() ? t.to(at::kHalf) : t; });
}

// Returns whether it has dealt with the operator.
bool compute_for_old_torch(const c10::OperatorHandle& op, Values& values) {
  std::string name = op.schema().name();
  if (name == kUnscale) {
    unscale(tensors_in({values[0]}), values[1].toTensor(), values[2].toTensor());
    return values.clear(), true;
  }
  if (name == kUpdateScale) return update_scale(values), values.resize(1), true;
  auto tensors = tensors_in(values);
  bool has_half = std::any_of(tensors.begin(), tensors.end(), [](auto& t) { return t.scalar_type() == at::kHalf; });
  bool is_to_float = name.ends_with("softmax") && values[2].isBool() && values[2].toBool();
  if (!has_half || is_to_float || name.ends_with("softmax_backward_data")) return false;
  Values tried = values;
  try {
    if (name.find("_norm") == std::string::npos && !name.starts_with("aten::convolution"))
      return op.callBoxed(tried), values = tried, true;
  } catch (const c10::Error&) {
  }
  return compute_widened(op, values), true;
}

// CUDA graphs. A capture records the jobs of its streams, and is spoilt by any wait for one of them.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  OK;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  capture.add(resolve(stream));
  capture.id++, capture.is_spoilt = false, capture.is_on = true;
  OK;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  bool is_included = capture.is_on && capture.includes(find_stream(stream));
  *status = is_included ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  OK;
}
// Each version of CUDA has other further arguments, which torch does not use.
cudaError_t capture_info(cudaStream_t, cudaStreamCaptureStatus*, unsigned long long*) asm("cudaStreamGetCaptureInfo");
cudaError_t capture_info(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id) {
  if (id) *id = capture.id;
  return cudaStreamIsCapturing(stream, status);
}
asm(".globl cudaStreamGetCaptureInfo_v2\n.set cudaStreamGetCaptureInfo_v2, cudaStreamGetCaptureInfo");

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  Lock lock(capture.mutex);
  capture.is_on = false, capture.streams.clear();
  *graph = reinterpret_cast<cudaGraph_t>(new Jobs(std::exchange(capture.jobs, {})));
  return capture.is_spoilt ? last_error = cudaErrorStreamCaptureInvalidated : sticky_error.load();
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = reinterpret_cast<Jobs*>(graph)->size();
  OK;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t graph, unsigned long long) {
  *runnable = reinterpret_cast<cudaGraphExec_t>(graph);
  OK;
}
cudaError_t instantiate(cudaGraphExec_t*, cudaGraph_t) asm("cudaGraphInstantiate");
cudaError_t instantiate(cudaGraphExec_t* runnable, cudaGraph_t graph) {
  return cudaGraphInstantiateWithFlags(runnable, graph, 0);
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
  for (const auto& job : *reinterpret_cast<Jobs*>(runnable)) resolve(stream)->push(job);
  OK;
}
cudaError_t cudaGraphDestroy(cudaGraph_t) { OK; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { OK; }

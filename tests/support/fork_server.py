"""The last import of the server from which ranks are forked."""

import gc

gc.freeze()  # else a rank's first full collection copies every page of the server

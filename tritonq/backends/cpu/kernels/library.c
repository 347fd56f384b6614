// The CPU kernels, compiled once for each instruction set. The numbers for dtypes, norms and activations, such as
// FLOAT32, RMS and RELU, are defined on the command line by `library.py`.
//
// Each entry point returns 0, or 1 if it has no memory: for its scratch, or because its output is a fake tensor.
#include "requantize.h"
#include "stack.h"
#include "watch.h"

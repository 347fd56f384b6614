// The CPU kernels, compiled once for each instruction set. The numbers for dtypes, norms and activations, such as
// FLOAT32, RMS and RELU, are defined on the command line by `library.py`.
#include "attention.h"
#include "layer.h"
#include "requantize.h"

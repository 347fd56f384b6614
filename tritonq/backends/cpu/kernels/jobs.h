// What Python hands to the kernels. `library.py` reads these structs, so every field is a pointer, an int64_t or a
// double, and is declared on a line of its own. A null pointer leaves its step out.
#pragma once
#include <stdint.h>

// One layer: quantize the input, multiply, and apply the epilogue. Strides count elements.
typedef struct {
  int64_t threads;

  // The input: `rows` rows of `k` values. For a convolution, a row is one group's channels of one pixel.
  const void *x;
  int64_t x_dtype;
  int64_t x_stride;
  int64_t rows;
  int64_t k;

  // The prologue: a norm, or gate(x) * up. `up` has the dtype of x.
  const void *up;
  int64_t up_stride;
  int64_t gate;
  double gate_param;
  int64_t norm;
  const void *norm_weight;
  const void *norm_bias;
  int64_t norm_dtype;
  double eps;
  double offset;

  // Quantization, into `codes` [rows, width] and `x_scales`. Without `x`, those two are the input.
  const float *multiplier;
  int64_t multiplier_stride;  // from one expert's multiplier to the next
  int64_t rotate;  // the block: 0, 64 or 256
  const float *input_scale;
  const int32_t *input_zero_point;
  int64_t width;
  int8_t *codes;
  float *x_scales;
  double x_scale;  // of every row, if there are no `x_scales`
  const int32_t *x_zero_points;
  int64_t x_zero_point;  // of every row, if there are no `x_zero_points`

  // The weights: a matrix [n, taps * width] for each of `items` batch items, experts or groups.
  const int8_t *weight;
  int64_t items;
  int64_t n;
  const float *weight_scale;
  const int32_t *weight_sum;
  const int32_t *weight_zero_point;
  const void *bias;
  int64_t bias_dtype;
  const int32_t *accumulators;  // [rows, n], if another library has multiplied already

  // The expert of each slot. A row of the input serves slots / rows slots.
  const int64_t *index;
  int64_t slots;

  // A convolution, with zero padding. Its input and its output are each channels-first or channels-last.
  int64_t images;
  int64_t in_height;
  int64_t in_width;
  int64_t out_height;
  int64_t out_width;
  int64_t kernel_height;
  int64_t kernel_width;
  int64_t stride_height;
  int64_t stride_width;
  int64_t dilation_height;
  int64_t dilation_width;
  int64_t pad_top;
  int64_t pad_left;
  int64_t x_channels_first;
  int64_t out_channels_first;

  // The rest of the epilogue: out = activation(batch_norm(y) + residual). `residual` is laid out as `out` is.
  const void *batch_mean;
  const void *batch_variance;
  const void *batch_weight;
  const void *batch_bias;
  int64_t batch_dtype;
  double batch_eps;
  const void *residual;
  int64_t activation;
  double activation_param;
  double out_inverse;  // 1 / scale, for int8 output
  int64_t out_zero_point;
  void *out;
  int64_t out_dtype;
} Layer;

// An activation or a softmax, from `rows` contiguous rows of `k` codes or floats to codes.
typedef struct {
  int64_t threads;
  const void *x;
  int64_t x_dtype;
  int64_t rows;
  int64_t k;
  double x_scale;
  int64_t x_zero_point;
  int64_t softmax;
  int64_t activation;
  double activation_param;
  const float *slopes;  // row r takes slopes[r % channels] as its activation_param
  int64_t channels;
  double out_inverse;
  int64_t out_zero_point;
  int8_t *out;
} Requantize;

// Self-attention for the new tokens of each sequence. See `attention.py` for the shapes.
typedef struct {
  int64_t threads;
  int64_t dtype;
  int64_t batch;
  int64_t tokens;
  int64_t heads;
  int64_t kv_heads;
  int64_t size;
  int64_t has_norms;  // an RMS norm on each query head and each key head
  const void *query_weight;
  int64_t query_dtype;
  double query_eps;
  double query_offset;
  const void *key_weight;
  int64_t key_dtype;
  double key_eps;
  double key_offset;
  const void *qkv;
  void *store;
  int64_t room;
  int64_t length;  // of the cache before these tokens
  double scale;
  const void *cos;
  const void *sin;
  int64_t turned;  // the channels of a head that the rotary embedding turns
  int64_t rotary_stride;
  const void *mask;
  int64_t mask_dtype;
  int64_t mask_stride;
  int64_t mask_token_stride;
  int64_t is_causal;
  void *out;

  // For a whole decoder block, its four layers. Then `qkv` is the block's input, and `out` its output.
  const Layer *project;
  const Layer *output;
  const Layer *up;
  const Layer *down;
} Attention;

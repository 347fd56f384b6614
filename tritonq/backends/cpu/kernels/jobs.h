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
  int64_t norm_groups;  // of consecutive rows, each with a weight and a bias of its own
  double eps;
  double offset;

  // Quantization, into `codes` [rows, width] and `x_scales`. Without `x`, those two are the input.
  const float *multiplier;
  int64_t multiplier_stride;  // from one expert's multiplier to the next
  int64_t rotate;             // the block: 0, 64 or 256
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

  // The rest of the epilogue: out = activation(gain * batch_norm(y) + residual), where `residual` is laid out as `out`.
  const void *batch_mean;
  const void *batch_variance;
  const void *batch_weight;
  const void *batch_bias;
  int64_t batch_dtype;
  double batch_eps;
  const void *gain;  // [gain_groups, n], of a linear layer
  int64_t gain_dtype;
  int64_t gain_groups;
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

// The structs below are the records of the same names in `core/`, which say what their fields mean.

typedef struct {
  int64_t kind;
  const void *weight;
  const void *bias;
  int64_t dtype;
  int64_t width;
  double eps;
  double offset;
} Norm;

typedef struct {
  int64_t heads;
  int64_t kv_heads;
  int64_t size;
  double scale;
  int64_t turns_pairs;
  int64_t window;
  double soft_cap;
  const Norm *query_norm;
  const Norm *key_norm;
  const void *sinks;
  int64_t sinks_dtype;
  int64_t is_cross;
} Attention;

typedef struct {
  void *keys;
  void *values;
  int64_t dtype;
  int64_t sequence_stride;
  int64_t head_stride;
  int64_t slot_stride;
  const float *key_offset;
} Storage;

typedef struct {
  const void *cos;
  const void *sin;
  int64_t rotary_dtype;
  int64_t rotary_rows;  // after so many tokens, the tables start again
  int64_t turned;       // the channels of a head that they turn
  const float *query_scale;
  const void *mask;
  int64_t mask_dtype;
  int64_t mask_width;
  int64_t mask_stride;
  int64_t mask_token_stride;
  int64_t is_causal;
  const void *bias;
  int64_t bias_dtype;
  int64_t bias_width;
} Positions;

typedef struct {
  int64_t sequences;
  const int64_t *query_starts;
  const int64_t *key_starts;
  const int64_t *slots;
} Pages;

// A cache view with its positions. Python writes an array of these as plain integers, in this order.
typedef struct {
  const Storage *storage;
  int64_t start;
  int64_t length;
  const Pages *pages;
  const Positions *positions;
} Context;

typedef struct {
  const void *weight;
  const void *bias;
  int64_t dtype;
  int64_t top_k;
  int64_t is_sigmoid;
  int64_t normalizes;
  double scale;
  const void *choice_bias;
  int64_t choice_dtype;
  int64_t groups;
  int64_t top_groups;
  int64_t weighs_input;
  double gate_limit;
  double gate_slope;
  const Layer *shared_up;
  const Layer *shared_down;
  const void *shared_gate;
  int64_t shared_dtype;
} Router;

typedef struct {
  const Norm *before;
  const Layer *first;
  const Attention *attention;
  const Router *router;
  const Layer *second;
  const Norm *after;
  double scale;
} Half;

// One call on `x` [batch, tokens, features]: of `count` halves in turn, or of one attention alone.
typedef struct {
  int64_t threads;
  int64_t dtype;
  int64_t batch;
  int64_t tokens;
  int64_t features;
  const void *x;
  void *out;
  const Half *halves;
  int64_t count;
  const Attention *attention;
  const Context *contexts;  // one for each attention
} Call;

// Python objects are given by their addresses.
typedef struct {
  void *next_entry;   // Python's PyDict_Next
  void *clear_error;  // Python's PyErr_Clear
  void *describe;     // PyTorch's dltensor_from_py_object_no_sync
  const int64_t *dicts;
  int64_t dict_count;
  const int64_t *tensors;
  int64_t tensor_count;
  int64_t digest;          // of those two, once it is known
  const int64_t *regions;  // of memory: the address and the bytes of each
  int64_t region_count;
  const char *copies;  // of what they held, one after another
} Watch;

// Floats to codes: the rows of a matrix, or the pixels of images.
//
//   u = x, or norm(x) * weight + bias, or activation(x) * up
//   v = (u * multiplier) @ H
//   codes = round(v / scale) + zero point, with scale = max|v| / 127 unless it is static
//
// From u on, each step is the reference's fp32 operation in the reference's order, so the codes are equal bit for bit.
#pragma once
#include "activation.h"
#include "jobs.h"
#include "team.h"

#define BLOCK 64
#define WIDE_BLOCK 256

// Multiplies `count` values by `factor` and by the norm's weights, which are read from `first` on.
INLINE void weigh_line(float *line, int64_t count, float factor, const Norm *norm, int64_t first) {
  const void *weight = norm->weight;
  const int dtype = norm->dtype;
  const float offset = norm->offset;
  EACH_VECTOR(i, count) {
    AT(line, i) *= factor;
    if (weight) AT(line, i) *= load_some(dtype, element(weight, dtype, first + i), count - i) + offset;
  }
}

// `line` must have zeros after its values.
static void normalize(float *line, const Norm *norm) {
  const int64_t k = norm->width;
  vf mean = {0}, squares = {0};
  if (norm->kind == LAYER) {
    EACH_VECTOR(i, k) mean += AT(line, i);
    mean = splat(sum_lanes(mean) / k);
    EACH_VECTOR(i, k) AT(line, i) = choose(LANE < (int32_t)(k - i), AT(line, i) - mean, splat(0));
  }
  EACH_VECTOR(i, k) squares = multiply_add(AT(line, i), AT(line, i), squares);
  weigh_line(line, k, 1 / __builtin_sqrtf(sum_lanes(squares) / k + (float)norm->eps), norm, 0);
  if (norm->bias) read_line(ADD_TO, line, norm->bias, norm->dtype, k);
}

// The signs that a convolution gives its channels before it rotates them: `reference.flip`.
INLINE vi flipped_signs(int first_channel) {
  vi at = LANE + first_channel, pairs = at & at >> 1;
  return (pairs ^ pairs >> 2 ^ pairs >> 4) << 31;
}

// The stages of a rotation of `block` channels that stay within one vector.
INLINE vf butterflies(vf v, int64_t block) {
#define BUTTERFLY(distance)                 \
  if (distance < LANES && distance < block) \
  v = multiply_add(v, choose((LANE & distance) != 0, splat(-1), splat(1)), SWAP_LANES(v, distance))
  BUTTERFLY(1);
  BUTTERFLY(2);
  BUTTERFLY(4);
  BUTTERFLY(8);
#undef BUTTERFLY
  return v;
}

// The last two stages of a wide rotation, which mix four rotated blocks. Returns what `transform` does.
INLINE vi widen(float *line, int64_t width) {
  vi peak = {0};
  for (float *block = line; block < line + width; block += WIDE_BLOCK) {
    EACH_VECTOR(i, BLOCK) {
      const vf a = AT(block, i), b = AT(block, i + BLOCK), c = AT(block, i + 2 * BLOCK), d = AT(block, i + 3 * BLOCK);
      const vf v[] = {(a + b) + (c + d), (a - b) + (c - d), (a + b) - (c + d), (a - b) - (c - d)};
      UNROLL for (int j = 0; j < 4; j++)
        peak = max_int(peak, magnitude(AT(block, i + j * BLOCK) = v[j] * 0.5f));
    }
  }
  return peak;
}

// Smooths and rotates `line`, which has zeros up to a whole vector, and pads it. Returns the `magnitude` of the peak
// of each lane.
INLINE vi transform(const Layer *layer, float *line, const float *multiplier) {
  const int64_t k = layer->k, width = layer->width, flips = layer->images ? -1 : 0;
  if (multiplier) read_line(MULTIPLY_BY, line, multiplier, FLOAT32, k);
  for (int64_t i = ROUND_UP(k, LANES); i < width; i += LANES) AT(line, i) = splat(0);
  vi peak = {0};
  if (!layer->rotate) {
    EACH_VECTOR(i, width) peak = max_int(peak, magnitude(AT(line, i)));
    return peak;
  }
  for (float *block = line; block < line + width; block += BLOCK) {
    vf v[BLOCK / LANES];
    UNROLL for (int i = 0; i < BLOCK / LANES; i++) {
      v[i] = (vf)((vi)AT(block, i * LANES) ^ (flipped_signs(i * LANES) & (int32_t)flips));
      v[i] = butterflies(v[i], BLOCK);
    }
    UNROLL for (int distance = 1; distance < BLOCK / LANES; distance *= 2) {
      UNROLL for (int i = 0; i < BLOCK / LANES; i++) {
        if (i & distance) continue;
        vf low = v[i], high = v[i + distance];
        v[i] = low + high, v[i + distance] = low - high;
      }
    }
    UNROLL for (int i = 0; i < BLOCK / LANES; i++)
      peak = max_int(peak, magnitude(AT(block, i * LANES) = v[i] * 0.125f));
  }
  return layer->rotate == WIDE_BLOCK ? widen(line, width) : peak;
}

// Codes cannot hold NaN or infinity, so a row that has one carries it in its scale.
INLINE float scale_for(const float *fixed, int32_t peak_bits) {
  float peak;
  memcpy(&peak, &peak_bits, 4);
  return (fixed ? *fixed : MAX(peak * (1 / 127.0f), 0x1p-100f)) + 0 * peak;
}

INLINE void encode(const Layer *layer, int64_t row, const float *line, float scale) {
  int32_t zero_point = layer->input_zero_point ? *layer->input_zero_point : 0;
  write_codes(layer->codes + row * layer->width, line, layer->width, 1 / scale, zero_point);
}

static void quantize_rows(const void *job, int64_t number, void *scratch) {
  const Layer *layer = job;
  const int64_t k = layer->k, step = rows_per_task(layer->width), dtype = layer->x_dtype;
  float *line = scratch;
  for (int64_t row = number * step; row < MIN((number + 1) * step, layer->rows); row++) {
    read_line(SET, line, element(layer->x, dtype, row * layer->x_stride), dtype, k);
    if (layer->up) {
      activate(line, k, layer->gate, layer->gate_param);
      read_line(MULTIPLY_BY, line, element(layer->up, dtype, row * layer->up_stride), dtype, k);
    } else if (layer->norm) {
      const Norm norm = {layer->norm, layer->norm_weight, layer->norm_bias, layer->norm_dtype,
                         k,           layer->eps,         layer->offset};
      normalize(line, &norm);
    }
    const float *multiplier = layer->multiplier;
    if (layer->multiplier_stride)
      multiplier += MAX(MIN(layer->index[row], layer->items - 1), 0) * layer->multiplier_stride;
    encode(layer, row, line,
           layer->x_scales[row] = scale_for(layer->input_scale, max_lane(transform(layer, line, multiplier))));
  }
}

// Images become codes [images, groups, pixels, width]. Under a 1x1 window each pixel has a scale, and otherwise each
// group of each image does. Those take the peak of all its pixels, so a first pass over them finds only that.
typedef struct {
  const Layer *layer;
  int32_t *peaks;  // [images, groups], or null
  int64_t step, encodes;
} Pixels;

INLINE void gather_pixels(int dtype, float *lines, int64_t stride, const void *x, int64_t k, int64_t area,
                          int64_t count) {
  EACH_VECTOR(first, k) {
    vi square[LANES];
    UNROLL for (int i = 0; i < LANES; i++)
      square[i] = first + i < k ? (vi)load_some(dtype, element(x, dtype, (first + i) * area), count) : splat_int(0);
    transpose(square);
    UNROLL for (int i = 0; i < LANES; i++)
      AT(lines, i * stride + first) = (vf)square[i];
  }
}

static void quantize_pixels(const void *job, int64_t number, void *scratch) {
  const Pixels *pixels = job;
  const Layer copy = *pixels->layer, *layer = &copy;  // so that the compiler knows that no store changes it
  const int64_t k = layer->k, groups = layer->items, area = layer->in_height * layer->in_width, dtype = layer->x_dtype;
  const int64_t runs = CDIV(area, pixels->step), plane = number / runs, start = number % runs * pixels->step;
  const int64_t end = MIN(start + pixels->step, area), stride = ROUND_UP(layer->width, LANES), group = plane % groups;
  const float *multiplier = layer->multiplier ? layer->multiplier + group * k : NULL;
  const float shared_scale =
      scale_for(layer->input_scale, pixels->peaks && pixels->encodes && !layer->input_scale ? pixels->peaks[plane] : 0);
  const int64_t first_row = (plane / groups * area) * groups + group;  // if the channels are last
  vi peaks = {0};
  for (int64_t pixel = start; pixel < end; pixel++) {
    float *line = scratch;
    if (layer->x_channels_first) {
      const void *x = element(layer->x, dtype, plane * k * area + pixel);
      if (pixel % LANES == 0 && dtype == INT8)
        gather_pixels(INT8, line, stride, x, k, area, end - pixel);
      else if (pixel % LANES == 0)
        WITH_FLOAT_DTYPE(dtype, gather_pixels, line, stride, x, k, area, end - pixel);
      line += pixel % LANES * stride;
    } else {
      read_line(SET, line, element(layer->x, dtype, (first_row + pixel * groups) * k), dtype, k);
    }
    const int64_t row = plane * area + pixel;
    if (dtype == INT8) {  // codes are only laid out
      for (int64_t i = k; i < stride; i++) line[i] = layer->x_zero_point;
      write_line_of(INT8, layer->codes + row * layer->width, line, layer->width);
      continue;
    }
    const vi row_peaks = transform(layer, line, multiplier);
    peaks = max_int(peaks, row_peaks);
    if (!pixels->peaks)
      encode(layer, row, line, layer->x_scales[row] = scale_for(layer->input_scale, max_lane(row_peaks)));
    else if (pixels->encodes)
      encode(layer, row, line, shared_scale);
  }
  for (int32_t seen = 0, peak = max_lane(peaks); pixels->peaks && peak > seen;)
    if (__atomic_compare_exchange_n(pixels->peaks + plane, &seen, peak, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) break;
}

static int quantize_images(const Layer *layer) {
  const int64_t planes = layer->images * layer->items, step = ROUND_UP(rows_per_task(layer->width), 32);
  const int64_t tasks = planes * CDIV(layer->in_height * layer->in_width, step);
  const int64_t scratch = LANES * ROUND_UP(layer->width, LANES) * sizeof(float);
  const int per_image = layer->kernel_height * layer->kernel_width > 1 && layer->x_dtype != INT8;
  Pixels pixels = {layer, per_image ? calloc(planes, sizeof(int32_t)) : NULL, step, 0};
  int failed = per_image && !pixels.peaks;
  if (!failed && per_image && !layer->input_scale)
    failed = run_tasks(quantize_pixels, &pixels, tasks, scratch, layer->threads);
  pixels.encodes = 1;
  failed = failed || run_tasks(quantize_pixels, &pixels, tasks, scratch, layer->threads);
  for (int64_t i = 0; pixels.peaks && i < planes; i++)
    layer->x_scales[i] = scale_for(layer->input_scale, pixels.peaks[i]);
  free(pixels.peaks);
  return failed;
}

// Fills `codes` and `x_scales`.
int quantize(const Layer *layer) {
  if (!layer->codes) return 1;
  if (layer->images) return quantize_images(layer);
  const int64_t tasks = CDIV(layer->rows, rows_per_task(layer->width));
  return run_tasks(quantize_rows, layer, tasks, ROUND_UP(layer->width, LANES) * sizeof(float), layer->threads);
}

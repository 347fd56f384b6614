// The one epilogue of every product.
//
//   acc -= x_zero_point * weight_sum + x_sum * weight_zero_point        in int32
//   y = activation(batch_norm(acc * x_scale * weight_scale + bias) + residual)
#pragma once
#include "activation.h"
#include "rows.h"

// What the epilogue needs to know of up to COLUMNS columns. Steps that a layer lacks hold zeros.
typedef struct {
  int64_t first, count, has_shifts;
  float scale[COLUMNS], bias[COLUMNS], integer_bias[COLUMNS];
  int32_t sum[COLUMNS], zero_point[COLUMNS], excess[COLUMNS];  // `excess` is what BIAS has added to an accumulator
} Columns;

static void load_columns(const Layer *layer, int64_t item, int64_t first, int64_t count, Columns *columns) {
  const int64_t at = item * layer->n + first, dtype = layer->bias_dtype;
  *columns = (Columns){first, count, layer->weight_sum || layer->weight_zero_point || (layer->bias && dtype == INT32)};
  read_line(SET, columns->scale, layer->weight_scale + at, FLOAT32, count);
  if (layer->bias)
    read_line(SET, dtype == INT32 ? columns->integer_bias : columns->bias, element(layer->bias, dtype, at), dtype,
              count);
  if (layer->weight_sum) memcpy(columns->sum, layer->weight_sum + at, count * sizeof(int32_t));
  if (layer->weight_zero_point) memcpy(columns->zero_point, layer->weight_zero_point + at, count * sizeof(int32_t));
  if (!layer->batch_variance) return;
  EACH_VECTOR(j, count) {
#define STATISTIC(name) load_some(layer->batch_dtype, element(layer->name, layer->batch_dtype, at + j), count - j)
    vf deviation = STATISTIC(batch_variance) + (float)layer->batch_eps;
    UNROLL for (int i = 0; i < LANES; i++)
      deviation[i] = __builtin_sqrtf(deviation[i]);
    vf gain = 1.0f / deviation;
    if (layer->batch_weight) gain *= STATISTIC(batch_weight);
    AT(columns->scale, j) *= gain;
    AT(columns->bias, j) = (AT(columns->bias, j) - STATISTIC(batch_mean)) * gain;
    if (layer->batch_bias) AT(columns->bias, j) += STATISTIC(batch_bias);
#undef STATISTIC
  }
}

// The lanes of `acc` go down the rows from i, or else along the columns from j.
INLINE vf dequantize(int down, int has_shifts, vi acc, const Rows *rows, int64_t i, const Columns *columns, int64_t j) {
#define ROW(type, spread, field) (down ? *(const type *)(rows->field + i) : spread(rows->field[i]))
#define COLUMN(type, spread, field) (down ? spread(columns->field[j]) : *(const type *)(columns->field + j))
  if (down) acc -= columns->excess[j];
  if (has_shifts) {
    acc -= ROW(vi, splat_int, zero_point) * COLUMN(vi, splat_int, sum);
    acc -= ROW(vi, splat_int, sum) * COLUMN(vi, splat_int, zero_point);
  }
  vf y = CONVERT(acc, vf);
  if (has_shifts) y += COLUMN(vf, splat, integer_bias);
  return y * ROW(vf, splat, scale) * COLUMN(vf, splat, scale) + COLUMN(vf, splat, bias);
#undef ROW
#undef COLUMN
}

// The rest, for `count` outputs that are adjacent from `at` on.
INLINE void write_outputs(const Layer *layer, float *line, int64_t at, int64_t count) {
  const int dtype = layer->out_dtype;
  if (layer->residual) read_line(ADD_TO, line, element(layer->residual, dtype, at), dtype, count);
  if (layer->activation) activate(line, count, layer->activation, layer->activation_param);
  if (dtype == INT8)
    write_codes((int8_t *)layer->out + at, line, count, layer->out_inverse, layer->out_zero_point);
  else
    write_floats(element(layer->out, dtype, at), dtype, line, count);
}

// For the accumulators of row i, from which `excess` is still to be taken.
static void finish_row(const Layer *layer, const int32_t *acc, int32_t excess, const Rows *rows, int64_t i,
                       const Columns *columns) {
  ALIGNED float line[COLUMNS];
  EACH_VECTOR(j, columns->count) {
    const vi sum = load_bytes(acc + j, (columns->count - j) * sizeof(int32_t)) - excess;
    AT(line, j) = dequantize(0, columns->has_shifts, sum, rows, i, columns, j);
  }
  write_outputs(layer, line, rows->out[i] + columns->first, columns->count);
}

// The usual epilogues take one pass: at most a residual and a ReLU, into floats. `floor` is 0 or minus infinity.
INLINE void write_vector(int dtype, void *out, const void *residual, int64_t at, vf y, float floor, int64_t count) {
  if (residual) y += load_some(dtype, element(residual, dtype, at), count);
  store_some(dtype, element(out, dtype, at), choose(y < floor, splat(floor), y), count);
}

// The outputs of a panel lie too far apart for the hardware to fetch them ahead.
INLINE void prefetch_outputs(const void *out, const void *residual, int64_t start, int64_t bytes) {
  for (int64_t at = start; at < start + bytes; at += 64) {
    __builtin_prefetch((char *)out + at, 1);
    if (residual) __builtin_prefetch((char *)residual + at);
  }
}

// For a panel's accumulators [COLUMNS, PANEL], whose `count` rows start at `first`. With a float dtype as `direct`, the
// epilogue is one that `write_vector` can apply.
#define BY_LINES (-1)
INLINE void finish_panel_as(int direct, const Layer *layer, const int32_t *acc, const Rows *rows, int64_t first,
                            int64_t count, const Columns *columns) {
  const int64_t stride = column_stride(layer), width = columns->count, start = columns->first,
                size = size_of(layer->out_dtype);
  const int has_shifts = direct == BY_LINES && columns->has_shifts;
  const float floor = layer->activation == RELU ? 0 : -__builtin_inff();
  void *out = layer->out;
  const void *residual = layer->residual;
  ALIGNED float lines[LANES][COLUMNS];
  for (int64_t i = 0, run; i < count; i += run) {
    const int64_t row = first + i;
    if (stride > 1) {  // channels first: a column's outputs are adjacent, up to the end of an image
      run = MIN(count - i, stride - rows->out[row] % stride);
      for (int64_t j = 0, to = rows->out[row] + start * stride; j < width; j++, to += stride) {
        prefetch_outputs(out, residual, (to + 12 * stride) * size, run * size + 63);
        EACH_VECTOR(at, run) {
          const vf y = dequantize(1, has_shifts, *(vi *)(acc + j * PANEL + i + at), rows, row + at, columns, j);
          if (direct == BY_LINES)
            AT(lines[0], at) = y;
          else
            write_vector(direct, out, residual, to + at, y, floor, run - at);
        }
        if (direct == BY_LINES) write_outputs(layer, lines[0], to, run);
      }
      continue;
    }
    run = MIN(count - i, LANES);
    EACH_VECTOR(j, width) {
      vi square[LANES];
      UNROLL for (int at = 0; at < LANES; at++)
        square[at] = (vi)dequantize(1, has_shifts, *(vi *)(acc + (j + at) * PANEL + i), rows, row, columns, j + at);
      transpose(square);
      UNROLL for (int at = 0; at < LANES; at++)
        AT(lines[at], j) = (vf)square[at];
    }
    for (int64_t at = 0; at < run; at++) {
      const int64_t to = rows->out[row + at] + start, ahead = row + at + 2 * LANES, total = rows->block->count;
      const int64_t later =
          ahead < total ? rows->out[ahead] + start : rows->out[MIN(ahead - total, total - 1)] + start + COLUMNS;
      prefetch_outputs(out, residual, later * size, width * size);
      if (direct == BY_LINES)
        write_outputs(layer, lines[at], to, width);
      else
        EACH_VECTOR(j, width) write_vector(direct, out, residual, to + j, AT(lines[at], j), floor, width - j);
    }
  }
}

static __attribute__((noinline)) void finish_panel(const Layer *layer, const int32_t *acc, const Rows *rows,
                                                   int64_t first, int64_t count, const Columns *columns) {
  if (columns->has_shifts || layer->out_dtype == INT8 || (layer->activation && layer->activation != RELU))
    finish_panel_as(BY_LINES, layer, acc, rows, first, count, columns);
  else
    WITH_FLOAT_DTYPE(layer->out_dtype, finish_panel_as, layer, acc, rows, first, count, columns);
}

// A whole layer in one call: quantize, then share the product among the threads as blocks of rows by spans of columns.
#pragma once
#include "corrections.h"
#include "epilogue.h"
#include "quantize.h"

// A block's packed rows should stay in the L2 cache while the weights go by.
#define BLOCK_BYTES (512 << 10)
// Threads take several tasks each, so that a slow one holds up little.
#define TASKS_PER_THREAD 8
// With few rows, though, a task of fewer weights than this would keep breaking their stream.
#define LEAST_STREAM (256 << 10)
// A product with fewer weights than this for every four rows is over before a second thread has started.
#define LEAST_SHARED (1 << 17)

typedef struct {
  const Layer *layer;
  const Block *blocks;
  const int64_t *slots;
  const int8_t *padding;
  int64_t span, spans, packed_bytes;
} Product;

static void multiply_span(const void *job, int64_t number, void *scratch) {
  const Product *product = job;
  const Layer *layer = product->layer;
  const Block *block = product->blocks + number / product->spans;
  const int64_t depth = taps_of(layer) * layer->width, start = number % product->spans * product->span;
  const int64_t end = MIN(start + product->span, layer->n), count = block->count;
  Rows *rows = scratch;
  if (rows->block != block) {
    rows->block = block, rows->is_few = are_few(layer, count);
    locate_rows(layer, product->slots, block, rows);
    if (!layer->accumulators) pack_rows(layer, product->padding, rows);
  }
  int32_t excess[FEW_ROWS] = {0};
  for (int64_t i = 0; BIAS && !SATURATES && rows->is_few && !layer->accumulators && i < count; i++)
    excess[i] = BIAS * sum_codes(rows->codes + i * ROUND_UP(depth, BYTES), depth);

  ALIGNED int32_t acc[COLUMNS * PANEL + LANES];
  ALIGNED Columns columns;
  for (int64_t first = start; first < end; first += COLUMNS) {
    load_columns(layer, block->item, first, MIN(end - first, COLUMNS), &columns);
    const int8_t *weight = layer->weight + (block->item * layer->n + first) * depth;
    if (layer->accumulators) {
      for (int64_t i = 0; i < count; i++)
        finish_row(layer, layer->accumulators + rows->out[i] + first, 0, rows, i, &columns);
    } else if (rows->is_few) {
      multiply_few(acc, rows->codes, count, weight, depth, columns.count, rows->is_symmetric);
      for (int64_t i = 0; i < count; i++) finish_row(layer, acc + i * COLUMNS, excess[i], rows, i, &columns);
    } else {
      Place *places = (Place *)(rows->codes + product->packed_bytes);
      for (int64_t i = 0, found = 0; i < count; i += PANEL) {
        const int64_t height = MIN(count - i, PANEL);
        const vi *panel = (vi *)(rows->codes + i * depth);
        multiply_panel(acc, panel, height, weight, depth, quad_stride(layer), columns.count);
        if (BIAS && i == 0) found = survey_weights(columns.excess, places, weight, depth, columns.count);
        if (SATURATES) correct_panel(acc, panel, height, weight, depth, quad_stride(layer), places, found);
        finish_panel(layer, acc, rows, i, height, &columns);
      }
    }
  }
}

// Lists the slots by expert, and sets where each expert's start. A slot that names no expert gets zeros.
static void sort_slots(const Layer *layer, int64_t *starts, int64_t *slots) {
  const int64_t bytes = layer->n * size_of(layer->out_dtype);
  memset(starts, 0, (layer->items + 2) * sizeof(int64_t));
  for (int64_t slot = 0; slot < layer->slots; slot++)
    if ((uint64_t)layer->index[slot] < (uint64_t)layer->items)
      starts[layer->index[slot] + 2]++;
    else
      memset((char *)layer->out + slot * bytes, 0, bytes);
  for (int64_t item = 0; item < layer->items; item++) starts[item + 2] += starts[item + 1];
  for (int64_t slot = 0; slot < layer->slots; slot++)
    if ((uint64_t)layer->index[slot] < (uint64_t)layer->items) slots[starts[layer->index[slot] + 1]++] = slot;
}

static int multiply(const Layer *layer) {
  const int64_t depth = taps_of(layer) * layer->width, items = layer->items, n = layer->n;
  const int64_t each = layer->images ? layer->images * layer->out_height * layer->out_width : layer->rows / items;
  const int64_t total = layer->index ? layer->slots : each * items;
  const int64_t step = MAX(MIN(BLOCK_BYTES / depth, MOST_ROWS) / PANEL, 1) * PANEL, most_blocks = total / step + items;
  Block *blocks = malloc(most_blocks * sizeof(Block) + (items + 2 + layer->slots) * sizeof(int64_t) + layer->width);
  if (!blocks) return 1;
  int64_t *starts = (int64_t *)(blocks + most_blocks), *slots = starts + items + 2, count = 0;
  int8_t *padding = memset(slots + layer->slots, layer->x_zero_point, layer->images ? layer->width : 0);
  if (layer->index) sort_slots(layer, starts, slots);
  for (int64_t item = 0; item < items; item++) {
    const int64_t first = layer->index ? starts[item] : layer->images ? 0 : item * each;
    const int64_t end = layer->index ? starts[item + 1] : first + each;
    for (int64_t at = first; at < end; at += step) blocks[count++] = (Block){item, at, MIN(end - at, step)};
  }
  const int64_t threads = CDIV(total, 4) * n * depth < LEAST_SHARED ? 1 : layer->threads;
  const int64_t streams = total <= FEW_ROWS ? CDIV(count * n * depth, threads * LEAST_STREAM) : TASKS_PER_THREAD;
  const int64_t wanted = threads == 1 || !count ? 1 : CDIV(MIN(streams, TASKS_PER_THREAD) * threads, count);
  const int64_t span = ROUND_UP(CDIV(n, wanted), total <= FEW_ROWS ? 32 : COLUMNS), spans = CDIV(n, span);
  const int is_few = are_few(layer, total);
  const int64_t packed = (is_few ? total : ROUND_UP(MIN(step, total), LANES)) * ROUND_UP(depth, BYTES);
  const int64_t places = SATURATES && !is_few ? (MIN(n, COLUMNS) * depth / 4 + 1) * sizeof(Place) : 0;
  const Product product = {layer, blocks, layer->index ? slots : NULL, padding, span, spans, packed};
  const int failed = run_tasks(multiply_span, &product, count * spans, sizeof(Rows) + packed + places, threads);
  free(blocks);
  return failed;
}

int run_layer(const Layer *job) {
  if (!job->out) return 1;
  if (!job->x) return multiply(job);
  Layer layer = *job;
  const int64_t scale_bytes = ROUND_UP(layer.rows * sizeof(float), 64);
  void *memory = malloc(scale_bytes + layer.rows * layer.width + 64);
  if (!memory) return 1;
  layer.x_scales = layer.x_dtype == INT8 ? NULL : align(memory);
  layer.codes = (int8_t *)align(memory) + scale_bytes;
  const int failed = quantize(&layer) || multiply(&layer);
  free(memory);
  return failed;
}

/* The weights of a source that has them in PyTorch's own formats, and what their reader is told. */
#ifndef ENGINE_WEIGHTS_PYTORCH_SCAN_H
#define ENGINE_WEIGHTS_PYTORCH_SCAN_H

#include "engine/weights/scan.h"

/* Fills scan->pickles and claims their files, or leaves it empty. With `model_only`, weights at the
 * top of a folder hide those below, and a single file may have any name. */
int pytorch_scan_find(struct weights_scan *scan, bool model_only);

/* Whether that could find any in a folder, by the names of its files. It reads nothing. */
int pytorch_scan_expect(bool *expected, struct file_source *folder);

/* Brings a file to a local path, and notes that. */
int pytorch_scan_fetch(struct pytorch_file *file, const struct source_meter *meter);

/* The table that a ckpt_pickle_fn is given. */
int pytorch_scan_table(ckpt_table **table, const struct weights_scan *scan);

/* Adds weight sets to the layout, so that export puts the tensors that a reader made of
 * unet/diffusion_pytorch_model.bin in unet/diffusion_pytorch_model.safetensors. */
int pytorch_scan_lay_out(struct weights_scan *scan, const ckpt_piece *pieces, size_t count);

#endif

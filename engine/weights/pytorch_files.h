/* Telling PyTorch's own files by their names and their first and last bytes. The engine reads no
 * further into them: that is for PyTorch, through a ckpt_pickle_fn. */
#ifndef ENGINE_WEIGHTS_PYTORCH_FILES_H
#define ENGINE_WEIGHTS_PYTORCH_FILES_H

#include "engine/files/files.h"

/* "X.pt", "X.pth", "X.bin", "X.ckpt", and the first two with ".tar". */
bool pytorch_file_has_ending(const char *path);

/* "pytorch_model.bin.index.json", or a variant's. */
bool pytorch_file_is_index(const char *path);

/* The data files of torch.distributed.checkpoint, and the files that describe them. */
bool pytorch_file_is_dcp_data(const char *path);
bool pytorch_file_is_dcp_metadata(const char *path);

/* The states of DeepSpeed's ZeRO without any other parallelism, and the one of them that every such
 * folder has. */
bool pytorch_file_is_zero(const char *path);
bool pytorch_file_is_first_zero(const char *path);

/* What DeepSpeed writes only with experts, pipelines, tensor parallelism or NVMe, and the file by
 * which Hugging Face's Trainer marks a folder that it reads itself. */
bool pytorch_file_keeps_zero_unread(const char *path);

/* Whether it is named like what a trainer keeps beside the weights: optimizer.pt and the like. */
bool pytorch_file_is_trainer_state(const char *path);

/* Whether the file is a zip archive or a pickle, as torch.save writes them. One that is empty, or
 * an archive without its end, is an error. */
int pytorch_file_sniff(bool *is_pickle, const struct source_file *file, const cancel_flag *cancel);

#endif

/* Finding the tensors that a checkpoint left to its base. */
#ifndef ENGINE_EXPORT_BASE_H
#define ENGINE_EXPORT_BASE_H

#include "engine/export/select.h"
#include "engine/weights/base_match.h"

/* Each is opened once, however many checkpoints it is under. Zero is empty. */
struct export_bases {
    VEC(struct tensor_source *) opened;
    struct map by_address;
    struct arena arena;
};

enum {
    LONGEST_CHAIN = 1000
};

/* A base that is files at a path, and the digest that they had at the save. */
struct file_base {
    const char *path, *sha256;
};

/* Gives NULLs if `user` has no base of that kind. */
int export_bases_read_file(struct file_base *base, struct arena *arena, ckpt_checkpoint *user,
                           ckpt_op *op);

/* Fails for a checkpoint that needs a base and does not say what for. */
int export_bases_check(const ckpt_checkpoint *checkpoint);

/* Gives NULL if `user` has no base. */
int export_bases_open(const struct tensor_source **base, struct export_bases *bases,
                      ckpt_checkpoint *user, ckpt_op *op);

/* Safetensors at an address, which must have the digest `sha256` unless that is NULL. */
int export_bases_open_weights(const struct tensor_source **base, struct export_bases *bases,
                              const char *address, const char *sha256, ckpt_op *op);

/* Finds each frozen tensor among `tensors` in the base, or in that one's base, or fails. */
int export_bases_fill(struct export_tensors *tensors, const struct export_request *request,
                      struct arena *arena);

/* Visits the stored ranges that a tensor is made of: one of `own`, or those that a base has. */
typedef int (*range_visit_fn)(void *arg, const struct stored_range *range);
int export_tensor_ranges(const struct export_tensor *tensor, const struct tensor_source *own,
                         range_visit_fn visit, void *arg);
void export_bases_close(struct export_bases *bases);

#endif

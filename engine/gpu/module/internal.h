/* What the files of the GPU module share. */
#ifndef ENGINE_GPU_MODULE_INTERNAL_H
#define ENGINE_GPU_MODULE_INTERNAL_H

#include "engine/gpu/module.h"

struct import {
    const char *name;
    void *slot; /* a pointer to a function pointer */
};

/* For a list of function names: declares a pointer to each, and lists those in a struct `api`. */
#define IMPORT_POINTER(name) __typeof__(name) *name; /* NOLINT(bugprone-macro-parentheses) */
#define IMPORT_ROW(name) {#name, &api.name},

/* Fills the slots from whichever of `files` the process has loaded, or else from the first. The
 * application's own copy is the one that suits its driver, and that made its communicators. Both
 * lists end with a null name. */
int imports_bind(const char *const *files, const struct import *wanted, gpu_report_fn report);

int cuda_open(const struct cuda_calls **calls, gpu_report_fn report);
int nccl_open(const struct nccl_calls **calls, gpu_report_fn report);

#endif

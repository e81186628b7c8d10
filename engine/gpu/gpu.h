/* Loading the GPU module on demand, and checking the caller's device pieces with it. */
#ifndef ENGINE_GPU_GPU_H
#define ENGINE_GPU_GPU_H

#include "engine/gpu/module.h"
#include "engine/tensor/view.h"

/* What these give lasts as long as the process. */
int gpu_cuda(const cuda_calls **cuda);
int gpu_nccl(const nccl_calls **nccl);

/* The device and the stream of one call's device pieces. Zero until there is one. */
typedef struct site {
    const cuda_calls *cuda;
    int device;
    void *stream;
} site;

/* Checks a piece's memory if it is on a device. */
int site_admit(site *origin, const view *memory, void *stream);

/* Work on a stream that is being captured would only be recorded, and never run. */
int gpu_check_stream(const cuda_calls *cuda, void *stream);

#endif

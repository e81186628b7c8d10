/* Loading the GPU module on demand, and checking the caller's device pieces with it. */
#ifndef ENGINE_GPU_GPU_H
#define ENGINE_GPU_GPU_H

#include "engine/gpu/module.h"
#include "engine/tensor/view.h"

/* What these give lasts as long as the process. */
int gpu_cuda(const struct cuda_calls **cuda);
int gpu_nccl(const struct nccl_calls **nccl);

/* The device and the stream of one call's device pieces. Zero until there is one. */
struct device_context {
    const struct cuda_calls *cuda;
    int device;
    void *stream;
};

/* Checks a piece's memory if it is on a device. */
int device_context_admit(struct device_context *device_context, const struct view *view,
                         void *stream);

/* Work on a stream that is being captured would only be recorded, and never run. */
int gpu_check_stream(const struct cuda_calls *cuda, void *stream);

#endif

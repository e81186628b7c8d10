/* The module's entry, and how it finds NVIDIA's libraries. */
#include "engine/gpu/module/internal.h"

#include <dlfcn.h>
#include <string.h>

CKPT_API const struct gpu_module ckpt_gpu_module = {CKPT_VERSION, cuda_open, nccl_open};

int imports_bind(const char *const *files, const struct import *wanted, gpu_report_fn report)
{
    void *library = NULL;
    for (const char *const *file = files; *file && !library; file++)
        library = dlopen(*file, RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD);
    if (!library && !(library = dlopen(files[0], RTLD_NOW | RTLD_LOCAL)))
        return report(CKPT_EUNSUPPORTED, "%s; put its folder in LD_LIBRARY_PATH", dlerror());
    for (; wanted->name; wanted++) {
        void *function = dlsym(library, wanted->name);
        if (!function)
            return report(CKPT_EUNSUPPORTED, "%s; that library is too old", dlerror());
        memcpy(wanted->slot, &function, sizeof function);
    }
    return CKPT_OK;
}

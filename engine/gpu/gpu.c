/* Finding and loading the GPU module, which is never unloaded, and checking device pieces. */
#include "engine/gpu/gpu.h"

#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct {
    pthread_mutex_t lock;
    const struct gpu_module *module;
    const struct cuda_calls *cuda;
    const struct nccl_calls *nccl;
} loaded = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* The shared library, or the program that links the static one. The loader knows a program only as
 * argv[0], which need not be a path. */
static bool find_own_file(char path[PATH_MAX])
{
    Dl_info self;
    struct link_map *object;
    return dladdr1(&loaded, &self, (void **)&object, RTLD_DL_LINKMAP) &&
           realpath(*object->l_name ? object->l_name : "/proc/self/exe", path);
}

/* The module lies beside that file, or wherever the system keeps libraries. */
static void *open_module(void)
{
    const char *given = secure_getenv("CHUNKPOINT_GPU_MODULE");
    if (given && *given)
        return dlopen(given, RTLD_NOW | RTLD_LOCAL);
    char own[PATH_MAX], path[PATH_MAX];
    void *library = NULL;
    if (find_own_file(own) &&
        snprintf(path, sizeof path, "%s/" GPU_MODULE_FILE, dirname(own)) < (int)sizeof path)
        library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    return library ? library : dlopen(GPU_MODULE_FILE, RTLD_NOW | RTLD_LOCAL);
}

static int load_module(void)
{
    if (loaded.module)
        return CKPT_OK;
    void *library = open_module();
    const struct gpu_module *module = library ? dlsym(library, GPU_MODULE_ENTRY) : NULL;
    if (!module)
        return fail(CKPT_EUNSUPPORTED,
                    "the GPU module is missing (%s): build Chunkpoint where the CUDA toolkit and "
                    "nccl.h are installed",
                    dlerror());
    if (strcmp(module->version, CKPT_VERSION) != 0)
        return fail(CKPT_EUNSUPPORTED, "the GPU module is of release %s, and the library of %s",
                    module->version, CKPT_VERSION);
    loaded.module = module;
    return CKPT_OK;
}

int gpu_cuda(const struct cuda_calls **cuda)
{
    pthread_mutex_lock(&loaded.lock);
    int rc = load_module();
    if (rc == CKPT_OK && !loaded.cuda &&
        (rc = loaded.module->open_cuda(cuda, ckpt_error_set)) == CKPT_OK)
        loaded.cuda = *cuda;
    *cuda = loaded.cuda;
    pthread_mutex_unlock(&loaded.lock);
    return rc;
}

int gpu_nccl(const struct nccl_calls **nccl)
{
    pthread_mutex_lock(&loaded.lock);
    int rc = load_module();
    if (rc == CKPT_OK && !loaded.nccl &&
        (rc = loaded.module->open_nccl(nccl, ckpt_error_set)) == CKPT_OK)
        loaded.nccl = *nccl;
    *nccl = loaded.nccl;
    pthread_mutex_unlock(&loaded.lock);
    return rc;
}

int ckpt_device_check(void)
{
    const struct cuda_calls *cuda;
    return gpu_cuda(&cuda);
}

int gpu_check_stream(const struct cuda_calls *cuda, void *stream)
{
    bool capturing;
    TRY(cuda->stream_is_capturing(&capturing, stream));
    return capturing ? fail(CKPT_EINVAL, "the stream is being captured into a CUDA graph")
                     : CKPT_OK;
}

static int device_context_open(struct device_context *device_context, void *stream)
{
    struct device_context found = {.stream = stream};
    TRY(gpu_cuda(&found.cuda));
    TRY(found.cuda->current_device(&found.device));
    TRY(gpu_check_stream(found.cuda, stream));
    *device_context = found;
    return CKPT_OK;
}

int device_context_admit(struct device_context *device_context, const struct view *view,
                         void *stream)
{
    if (!view->on_device)
        return CKPT_OK;
    if (!device_context->cuda)
        TRY(device_context_open(device_context, stream));
    if (stream != device_context->stream)
        return fail(CKPT_EINVAL, "its stream is not that of the device pieces before it");
    int device;
    TRY(device_context->cuda->locate(&device, view->data));
    if (device < 0)
        return fail(CKPT_EINVAL, "it is marked as a device piece, but is not in GPU memory");
    if (device != device_context->device)
        return fail(CKPT_EINVAL, "it is on GPU %d, but the current device is GPU %d", device,
                    device_context->device);
    return CKPT_OK;
}

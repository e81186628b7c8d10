/* The CUDA Runtime. Only calls whose ABI is the same in releases 12 and 13 are used, so one build
 * works with whichever of them the application has loaded. */
#include "engine/gpu/module/internal.h"

#include <cuda_runtime_api.h>

#define CUDA_IMPORTS(X)          \
    X(cudaEventCreateWithFlags)  \
    X(cudaEventDestroy)          \
    X(cudaEventQuery)            \
    X(cudaEventRecord)           \
    X(cudaFree)                  \
    X(cudaGetDevice)             \
    X(cudaGetDeviceCount)        \
    X(cudaGetErrorString)        \
    X(cudaGetLastError)          \
    X(cudaHostRegister)          \
    X(cudaHostUnregister)        \
    X(cudaMalloc)                \
    X(cudaMemcpy2DAsync)         \
    X(cudaMemcpyAsync)           \
    X(cudaPointerGetAttributes)  \
    X(cudaSetDevice)             \
    X(cudaStreamCreateWithFlags) \
    X(cudaStreamDestroy)         \
    X(cudaStreamIsCapturing)     \
    X(cudaStreamWaitEvent)       \
    X(cudaThreadExchangeStreamCaptureMode)

static struct {
    CUDA_IMPORTS(IMPORT_POINTER)
    gpu_report_fn report;
} api;

/* The runtime also keeps an error for the thread's next cudaGetLastError, where the application
 * would take it for one of its own. */
static void forget(cudaError_t error)
{
    if (error != cudaSuccess)
        api.cudaGetLastError();
}

static int check(cudaError_t error, const char *what)
{
    forget(error);
    if (error == cudaSuccess)
        return CKPT_OK;
    return api.report(CKPT_EDEVICE, "%s: %s (CUDA error %d)", what, api.cudaGetErrorString(error),
                      (int)error);
}

static int current_device(int *device)
{
    return check(api.cudaGetDevice(device), "cannot find the current GPU");
}

/* In the default mode, a graph that another thread is capturing would make our calls fail. */
static int adopt_thread(int device)
{
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaError_t error = api.cudaThreadExchangeStreamCaptureMode(&mode);
    return check(error == cudaSuccess ? api.cudaSetDevice(device) : error, "cannot use the GPU");
}

static int locate(int *device, const void *memory)
{
    /* Release 13 added to the end of the struct. */
    union {
        struct cudaPointerAttributes of;
        char room[256];
    } found;
    cudaError_t error = api.cudaPointerGetAttributes(&found.of, memory);
    bool on_device = error == cudaSuccess && (found.of.type == cudaMemoryTypeDevice ||
                                              found.of.type == cudaMemoryTypeManaged);
    *device = on_device ? found.of.device : -1;
    return check(error, "cannot look up a pointer");
}

static int stream_new(void **stream)
{
    cudaStream_t made = NULL;
    cudaError_t error = api.cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking);
    *stream = error == cudaSuccess ? made : NULL;
    return check(error, "cannot create a stream");
}

static void stream_free(void *stream)
{
    forget(api.cudaStreamDestroy(stream));
}

static int stream_is_capturing(bool *capturing, void *stream)
{
    enum cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    cudaError_t error = api.cudaStreamIsCapturing(stream, &status);
    *capturing = status != cudaStreamCaptureStatusNone;
    return check(error, "cannot use the stream");
}

static int stream_wait(void *stream, void *event)
{
    return check(api.cudaStreamWaitEvent(stream, event, 0), "cannot make a stream wait");
}

static int event_new(void **event)
{
    cudaEvent_t made = NULL;
    cudaError_t error = api.cudaEventCreateWithFlags(&made, cudaEventDisableTiming);
    *event = error == cudaSuccess ? made : NULL;
    return check(error, "cannot create an event");
}

static void event_free(void *event)
{
    forget(api.cudaEventDestroy(event));
}

static int event_record(void *event, void *stream)
{
    return check(api.cudaEventRecord(event, stream), "cannot record an event on the stream");
}

static int event_poll(bool *reached, void *event)
{
    cudaError_t error = api.cudaEventQuery(event);
    *reached = error == cudaSuccess;
    if (error != cudaErrorNotReady)
        return check(error, "the GPU failed");
    forget(error);
    return CKPT_OK;
}

static int pin(void *memory, size_t size)
{
    return check(api.cudaHostRegister(memory, size, cudaHostRegisterPortable),
                 "cannot pin host memory");
}

static void unpin(void *memory)
{
    forget(api.cudaHostUnregister(memory));
}

static int device_new(void **memory, size_t size)
{
    cudaError_t error = api.cudaMalloc(memory, size);
    *memory = error == cudaSuccess ? *memory : NULL;
    return check(error, "cannot allocate GPU memory");
}

static void device_free(void *memory)
{
    forget(api.cudaFree(memory));
}

static int copy(const struct copy_rows *rows, void *stream)
{
    cudaError_t error =
        rows->count == 1
            ? api.cudaMemcpyAsync(rows->to, rows->from, rows->width, cudaMemcpyDefault, stream)
            : api.cudaMemcpy2DAsync(rows->to, (size_t)rows->to_pitch, rows->from,
                                    (size_t)rows->from_pitch, rows->width, rows->count,
                                    cudaMemcpyDefault, stream);
    return check(error, "cannot copy to or from the GPU");
}

int cuda_open(const struct cuda_calls **calls, gpu_report_fn report)
{
    static const struct cuda_calls table = {
        current_device, adopt_thread, locate,      stream_new,   stream_free, stream_is_capturing,
        stream_wait,    event_new,    event_free,  event_record, event_poll,  pin,
        unpin,          device_new,   device_free, copy,
    };
    static const char *const files[] = {
        CUDART_VERSION >= 13000 ? "libcudart.so.13" : "libcudart.so.12",
        CUDART_VERSION >= 13000 ? "libcudart.so.12" : "libcudart.so.13", NULL};
    static const struct import wanted[] = {CUDA_IMPORTS(IMPORT_ROW){0}};
    api.report = report;
    int rc = imports_bind(files, wanted, report);
    if (rc != CKPT_OK)
        return rc;
    int count = 0;
    cudaError_t error = api.cudaGetDeviceCount(&count);
    if (error == cudaSuccess && count == 0)
        error = cudaErrorNoDevice;
    *calls = &table;
    return check(error, error == cudaErrorInsufficientDriver
                            ? "there is no NVIDIA driver, or it is too old"
                            : "no GPU can be used");
}

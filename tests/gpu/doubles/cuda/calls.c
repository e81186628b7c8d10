/* What every call goes through: the lock, the thread's device and last error, and planned faults.
 */
#include "engine/gpu/module.h"
#include "tests/gpu/doubles/cuda/internal.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pid_t initialised_in;

static _Thread_local struct {
    const char *call;
    bool in_library;
    int device;
    unsigned selected; /* a bit for each device that has ever been current */
    cudaError_t last_error;
} thread;

void double_violation(const char *format, ...)
{
    char text[512];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    fprintf(stderr, DOUBLE_VIOLATION "%s (in %s)\n", text, thread.call);
    abort();
}

void *double_alloc(size_t size)
{
    void *made = calloc(1, size);
    if (!made)
        abort();
    return made;
}

void double_lock(const char *call, const void *caller)
{
    Dl_info from;
    thread.call = call;
    thread.in_library = caller && dladdr(caller, &from) && strstr(from.dli_fname, GPU_MODULE_FILE);
    pthread_mutex_lock(&lock);
}

void double_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

void double_nap(void)
{
    pthread_mutex_unlock(&lock);
    usleep(200);
    pthread_mutex_lock(&lock);
}

bool double_in_library(void)
{
    return thread.in_library;
}

const char *call_name(void)
{
    return thread.call;
}

int double_current_device(void)
{
    return thread.device;
}

/* CUDA allows it, but such a thread has also made a context on the device that it started with. */
void check_selected(int device)
{
    if (device != thread.device && !(thread.selected & 1u << device))
        double_violation("the thread has never selected device %d", device);
}

static cudaError_t initialise(void)
{
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (set.has_no_driver)
        return cudaErrorInsufficientDriver;
    if (visible && !*visible)
        return cudaErrorNoDevice;
    if (!initialised_in) {
        initialised_in = getpid();
        scheduler_start();
    }
    return initialised_in == getpid() ? cudaSuccess : cudaErrorInitializationError;
}

cudaError_t call_enter(const char *call, const void *caller, unsigned traits)
{
    double_lock(call, caller);
    cudaError_t error = initialise();
    if (!error && (traits & CALL_UNSAFE))
        error = capture_check_unsafe();
    if (error)
        return error;
    if (!(traits & CALL_NO_CONTEXT))
        double_tallies()->contexts |= 1u << thread.device;
    if (traits & CALL_RELEASES)
        return cudaSuccess;
    if (!set.is_dead && !(traits & CALL_POLLS) && double_fault_strikes() && !set.is_dead)
        return traits & CALL_UNSAFE ? cudaErrorMemoryAllocation : cudaErrorUnknown;
    return set.is_dead ? cudaErrorIllegalAddress : cudaSuccess;
}

cudaError_t call_leave(cudaError_t result)
{
    if (set.is_dead)
        result = cudaErrorIllegalAddress;
    if (result != cudaSuccess)
        thread.last_error = result;
    double_unlock();
    return result;
}

cudaError_t cudaGetLastError(void)
{
    cudaError_t last = thread.last_error;
    thread.last_error = cudaSuccess;
    return last;
}

const char *cudaGetErrorString(cudaError_t error)
{
    switch (error) {
    case cudaErrorMemoryAllocation:
        return "out of memory";
    case cudaErrorInsufficientDriver:
        return "the driver is older than the runtime";
    case cudaErrorNoDevice:
        return "no device was found";
    case cudaErrorIllegalAddress:
        return "a kernel used a bad address";
    default:
        return "the double refused";
    }
}

static cudaError_t give(int *out, int value)
{
    *out = value;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    return CALL(CALL_NO_CONTEXT, give(count, DEVICE_COUNT));
}

cudaError_t cudaGetDevice(int *device)
{
    return CALL(CALL_NO_CONTEXT, give(device, thread.device));
}

static cudaError_t select_device(int device)
{
    if (device < 0 || device >= DEVICE_COUNT)
        return cudaErrorInvalidDevice;
    double_tallies()->contexts |= 1u << device;
    thread.selected |= 1u << device | 1u << thread.device;
    return give(&thread.device, device);
}

cudaError_t cudaSetDevice(int device)
{
    return CALL(CALL_NO_CONTEXT, select_device(device));
}

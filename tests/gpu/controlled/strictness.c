/* The doubles themselves: they defer what CUDA may defer, and refuse what it leaves undefined. */
#include "tests/gpu/support/card.h"

#include <nccl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    SIZE = 4096
};

static uint8_t *pinned_page(void)
{
    /* Far from where the kernel puts things, so nothing takes its place once it is unmapped. */
    void *remote = (void *)0x180000000000;
    uint8_t *page = mmap(remote, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    expect_cuda(cudaHostRegister(page, SIZE, cudaHostRegisterDefault));
    return page;
}

static void download(void *to, const void *from, cudaStream_t stream)
{
    expect_cuda(cudaMemcpyAsync(to, from, SIZE, cudaMemcpyDefault, stream));
}

Test(strictness, the_host_cannot_read_device_memory)
{
    int ends[2];
    cr_assert_eq(pipe(ends), 0);
    cr_assert_eq(write(ends[1], card_memory("x", 1), 1), -1);
}

Test(strictness, a_wait_is_for_the_record_that_was_the_latest_at_the_call)
{
    cudaStream_t first = card_stream(), second = card_stream();
    cudaEvent_t event;
    expect_cuda(cudaEventCreateWithFlags(&event, 0));
    expect_cuda(cudaEventRecord(event, first));
    expect_cuda(cudaStreamWaitEvent(second, event, 0));
    gate_close(first);
    expect_cuda(cudaEventRecord(event, first));
    expect_cuda(cudaStreamSynchronize(second));

    expect_cuda(cudaStreamWaitEvent(second, event, 0));
    cr_assert_eq(cudaStreamQuery(second), cudaErrorNotReady);
    cr_assert_eq(cudaEventQuery(event), cudaErrorNotReady);
    gate_open();
    expect_cuda(cudaStreamSynchronize(second));
    expect_cuda(cudaEventQuery(event));
}

Test(strictness, the_legacy_stream_holds_up_blocking_streams_and_no_others)
{
    cudaStream_t blocking, apart = card_stream();
    uint8_t *early = pinned_page(), *late = pinned_page();
    void *memory = card_memory(NULL, SIZE);
    expect_cuda(cudaStreamCreateWithFlags(&blocking, cudaStreamDefault));
    gate_close(NULL);
    expect_cuda(cudaMemsetAsync(memory, 7, SIZE, NULL));
    download(late, memory, blocking);
    download(early, memory, apart);
    expect_cuda(cudaStreamSynchronize(apart));
    gate_open();
    expect_cuda(cudaStreamSynchronize(blocking));
    cr_assert(early[0] == 0 && late[0] == 7);
}

Test(strictness, bad_copies_are_errors_which_the_thread_keeps_until_asked)
{
    uint8_t *page = pinned_page();
    void *memory = card_memory(NULL, SIZE);
    cr_assert_eq(cudaMemcpyAsync(page + 1, memory, SIZE, cudaMemcpyDefault, NULL),
                 cudaErrorInvalidValue);
    cr_assert_eq(cudaMemcpy2DAsync(page, 8, memory, SIZE, 8, 2, cudaMemcpyDefault, NULL),
                 cudaErrorInvalidValue);
    cr_assert_eq(cudaMemcpy2DAsync(page, 4, memory, 8, 8, 2, cudaMemcpyDefault, NULL),
                 cudaErrorInvalidPitchValue);
    cr_assert_eq(cudaGetLastError(), cudaErrorInvalidPitchValue);
    cr_assert_eq(cudaGetLastError(), cudaSuccess);
}

static void *query_event(void *event)
{
    return cudaEventQuery(event) == cudaErrorStreamCaptureUnsupported ? event : NULL;
}

Test(strictness, a_careless_thread_spoils_a_capture)
{
    cudaStream_t stream = card_stream();
    cudaEvent_t event;
    cudaGraph_t graph;
    pthread_t thread;
    void *refused;
    expect_cuda(cudaEventCreateWithFlags(&event, 0));
    expect_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    cr_assert_eq(pthread_create(&thread, NULL, query_event, event), 0);
    pthread_join(thread, &refused);
    cr_assert_not_null(refused);
    cr_assert_eq(cudaStreamEndCapture(stream, &graph), cudaErrorStreamCaptureInvalidated);
}

static void copy_to_pageable_memory(void)
{
    download(fixture_alloc(SIZE), card_memory(NULL, SIZE), NULL);
}

static uint8_t *queue_download(void **memory, cudaStream_t stream)
{
    uint8_t *page = pinned_page();
    *memory = card_memory(NULL, SIZE);
    gate_close(stream);
    download(page, *memory, stream);
    return page;
}

static void unpin_too_early(void)
{
    void *memory;
    cudaHostUnregister(queue_download(&memory, card_stream()));
}

static void free_too_early(void)
{
    void *memory;
    queue_download(&memory, card_stream());
    cudaFree(memory);
}

static void unmap_too_early(void)
{
    void *memory;
    munmap(queue_download(&memory, card_stream()), SIZE);
    gate_open();
    cudaDeviceSynchronize();
}

static void on_another_thread(void *(*body)(void *), void *arg)
{
    pthread_t thread;
    if (pthread_create(&thread, NULL, body, arg) == 0)
        pthread_join(thread, NULL);
}

static void *spoil(void *piece)
{
    card_spoil(piece);
    return NULL;
}

static void forget_to_select_the_device(void)
{
    expect_cuda(cudaSetDevice(1));
    ckpt_piece piece = card_room(fixture_tensor("w", SIZE, 1), card_stream());
    on_another_thread(spoil, &piece);
}

static void use_a_stream_of_another_device(void)
{
    void *memory = card_memory(NULL, SIZE);
    expect_cuda(cudaSetDevice(1));
    cudaMemsetAsync(memory, 0, SIZE, card_stream());
}

static ncclComm_t lone_rank(int blocking)
{
    ncclUniqueId id;
    ncclComm_t comm;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = blocking;
    ncclGetUniqueId(&id);
    ncclCommInitRankConfig(&comm, 1, id, 0, &config);
    return comm;
}

static void send_host_memory(void)
{
    ncclSend(pinned_page(), SIZE, ncclUint8, 0, lone_rank(1), NULL);
}

static void send_without_polling(void)
{
    ncclSend(card_memory(NULL, SIZE), SIZE, ncclUint8, 0, lone_rank(0), NULL);
}

static void receive_another_size(void)
{
    ncclComm_t comm = lone_rank(1);
    uint8_t *memory = card_memory(NULL, SIZE);
    ncclGroupStart();
    ncclSend(memory, 8, ncclUint8, 0, comm, NULL);
    ncclRecv(memory + 8, 16, ncclUint8, 0, comm, NULL);
    ncclGroupEnd();
    cudaDeviceSynchronize();
}

static void *start_group(void *arg)
{
    ncclGroupStart();
    return arg;
}

static void call_nccl_in_the_background(void)
{
    on_another_thread(start_group, NULL);
}

static void expect_violation(void (*offence)(void), const char *words)
{
    int ends[2], status;
    char said[1024] = "";
    cr_assert_eq(pipe(ends), 0);
    pid_t child = fork();
    if (child == 0) {
        dup2(ends[1], STDERR_FILENO);
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        signal(SIGABRT, SIG_DFL);
        offence();
        _exit(0);
    }
    close(ends[1]);
    cr_assert_eq(waitpid(child, &status, 0), child);
    cr_expect(read(ends[0], said, sizeof said - 1) > 0 && strstr(said, words),
              "wanted \"%s\", not \"%s\"", words, said);
    cr_expect(WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT, "%s", words);
    close(ends[0]);
}

Test(strictness, what_is_undefined_or_would_block_ends_the_process)
{
    scratch_path(""); /* so that the children do not report to Criterion */
    expect_violation(copy_to_pageable_memory, "neither pinned nor device memory");
    expect_violation(unpin_too_early, "queued work still uses");
    expect_violation(free_too_early, "queued work still uses");
    expect_violation(unmap_too_early, "unmapped while it was pinned");
    expect_violation(forget_to_select_the_device, "never selected device 1");
    expect_violation(use_a_stream_of_another_device, "got memory of device 0");
    expect_violation(send_host_memory, "not memory of device 0");
    expect_violation(send_without_polling, "still in progress");
    expect_violation(receive_another_size, "met a receive of 16");
    expect_violation(call_nccl_in_the_background, "a thread other than");
}

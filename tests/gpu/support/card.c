#include "tests/gpu/support/card.h"

#include "base/system.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    PATIENCE_MS = 20000,
    CHANCE_MS = 200 /* a card cannot tell us when the library is waiting for the gate */
};

int card_status(cudaError_t error)
{
    if (error == cudaSuccess)
        return CKPT_OK;
    return fail(CKPT_EDEVICE, "%s (CUDA error %d)", cudaGetErrorString(error), (int)error);
}

const struct double_controls *doubles(void)
{
    return dlsym(RTLD_DEFAULT, DOUBLE_SYMBOL);
}

void card_favour(enum favour streams)
{
    if (doubles())
        doubles()->favour(streams);
}

cudaStream_t card_stream(void)
{
    cudaStream_t stream;
    expect_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

void *card_memory(const void *bytes, size_t size)
{
    void *memory = NULL;
    if (size == 0)
        return NULL;
    expect_cuda(cudaMalloc(&memory, size));
    expect_cuda(bytes ? cudaMemcpy(memory, bytes, size, cudaMemcpyHostToDevice)
                      : cudaMemsetAsync(memory, 0, size, NULL));
    expect_cuda(cudaStreamSynchronize(NULL));
    return memory;
}

bool card_holds(const void *memory, const void *bytes, size_t size)
{
    uint8_t *found = malloc(MIB);
    bool same = found;
    for (size_t at = 0; at < size && same; at += MIB) {
        size_t part = min_u64(MIB, size - at);
        expect_cuda(cudaMemcpy(found, (const uint8_t *)memory + at, part, cudaMemcpyDeviceToHost));
        same = memcmp(found, (const uint8_t *)bytes + at, part) == 0;
    }
    free(found);
    return same;
}

ckpt_piece card_piece(ckpt_piece host, cudaStream_t stream)
{
    host.flags |= CKPT_PIECE_DEVICE;
    host.data = card_memory(host.data, host.size);
    host.device_stream = stream;
    return host;
}

ckpt_piece card_room(ckpt_piece host, cudaStream_t stream)
{
    host.data = NULL;
    return card_piece(host, stream);
}

void card_assign(const ckpt_piece *piece, const ckpt_piece *from)
{
    expect_cuda(cudaMemcpyAsync(piece->data, from->data, piece->size, cudaMemcpyDeviceToDevice,
                                piece->device_stream));
}

void card_spoil(const ckpt_piece *piece)
{
    expect_cuda(cudaMemsetAsync(piece->data, 0xee, piece->size, piece->device_stream));
}

static struct {
    atomic_bool is_open;
    int64_t closed_ms;
    uint64_t stuck_polls;
} gate;

static bool has_had_its_chance(void)
{
    return doubles() ? doubles()->counts().stuck_polls > gate.stuck_polls
                     : clock_steady_ms() > gate.closed_ms + CHANCE_MS;
}

static void hold_stream(void *opens_itself)
{
    while (!gate.is_open && !(opens_itself && has_had_its_chance())) {
        if (clock_steady_ms() > gate.closed_ms + PATIENCE_MS) {
            fputs("the test is stuck behind its own gate: a call waited for the device\n", stderr);
            abort();
        }
        usleep(200);
    }
}

static void close_gate(cudaStream_t stream, bool opens_itself)
{
    /* A card may load the kernels behind these at their first use, which waits for all streams. */
    static void *spare;
    if (!spare) {
        spare = card_memory(NULL, 2 * MIB);
        expect_cuda(cudaMemsetAsync((uint8_t *)spare + 1, 1, KIB + 1, stream));
        expect_cuda(cudaMemcpyAsync(spare, (uint8_t *)spare + MIB, MIB, cudaMemcpyDefault, stream));
        expect_cuda(cudaStreamSynchronize(stream));
    }
    gate.is_open = false;
    gate.closed_ms = clock_steady_ms();
    gate.stuck_polls = doubles() ? doubles()->counts().stuck_polls : 0;
    expect_cuda(cudaLaunchHostFunc(stream, hold_stream, opens_itself ? &gate : NULL));
}

void gate_close(cudaStream_t stream)
{
    close_gate(stream, false);
}

void gate_close_for_a_while(cudaStream_t stream)
{
    close_gate(stream, true);
}

void gate_open(void)
{
    gate.is_open = true;
}

bool gate_is_passed_by(ckpt_op *op)
{
    while (ckpt_op_wait(op, 1) == CKPT_EPENDING)
        if (has_had_its_chance())
            return false;
    return true;
}

struct rig rig_open(ckpt_store_options options)
{
    static unsigned opened;
    /* A container has little shared memory, and the tests that limit staging save a lot. */
    if (options.staging_bytes == 0)
        fixture_in_memory();
    struct rig rig = {.folder = scratch_format("store-%d-%u", getpid(), opened++)};
    rig.store = fixture_store_with(rig.folder, options);
    rig.run = fixture_run(rig.store, "run");
    rig.stream = card_stream();
    return rig;
}

void rig_close(struct rig *on)
{
    expect_ok(ckpt_run_close(on->run));
    ckpt_store_close(on->store);
    expect_all_released();
    scratch_remove(scratch_path(on->folder));
}

static int check_released(void)
{
    struct double_counts counts = doubles()->counts();
    const struct tally *kinds[] = {&counts.allocations, &counts.pins, &counts.streams,
                                   &counts.events, &counts.communicators};
    const char *names[] = {"allocations", "pins", "streams", "events", "communicators"};
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (kinds[i]->live > 0)
            return fail(CKPT_EINVAL, "%u %s are left", (unsigned)kinds[i]->live, names[i]);
    return CKPT_OK;
}

void expect_all_released(void)
{
    expect_cuda(cudaGetLastError());
    if (!doubles())
        return;
    /* An operation's thread may drop the last reference to a handle. */
    int64_t deadline = clock_steady_ms() + PATIENCE_MS;
    while (check_released() != CKPT_OK && clock_steady_ms() < deadline)
        usleep(1000);
    expect_ok(check_released());
}

int card_compare(struct rig *on, const char *address, const ckpt_piece *pieces, size_t count)
{
    ckpt_checkpoint *checkpoint;
    TRY(ckpt_checkpoint_open(&checkpoint, on->store, address));
    ckpt_piece *rooms = fixture_alloc(count * sizeof *rooms);
    for (size_t i = 0; i < count; i++)
        rooms[i] = card_room(pieces[i], on->stream);
    struct failure result = {0};
    failure_keep(&result, ckpt_checkpoint_load(checkpoint, rooms, count));
    ckpt_checkpoint_close(checkpoint);
    for (size_t i = 0; i < count && result.status == CKPT_OK; i++)
        expect_true(card_holds(rooms[i].data, pieces[i].data, pieces[i].size));
    return failure_raise(&result);
}

ckpt_weights *card_weights(struct rig *on, const char *address)
{
    const char *path = scratch_path(scratch_format("%s.safetensors", on->folder));
    ckpt_checkpoint *checkpoint;
    ckpt_op *op;
    ckpt_weights *weights;
    expect_ok(ckpt_checkpoint_open(&checkpoint, on->store, address));
    expect_ok(ckpt_checkpoint_export(&op, checkpoint, path, NULL));
    expect_ok(fixture_finish(op));
    ckpt_checkpoint_close(checkpoint);
    expect_ok(ckpt_weights_open(&weights, path, NULL));
    return weights;
}

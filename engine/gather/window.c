#include "engine/gather/window.h"

#include "engine/gpu/copy_batch.h"
#include "engine/manifest/manifest.h"

#include <inttypes.h>
#include <string.h>

static bool uses_nccl(const struct window *gate)
{
    return gate->net.nccl != NULL;
}

static int open_stream(struct window *gate, const struct device_context *origin)
{
    TRY(device_stream_open(&gate->way, origin, DEVICE_STREAM_FIRST_EVENT, gate->timeout_ms));
    TRY(pages_reserve(&gate->host, gate->size));
    return device_stream_pin(&gate->way, &gate->host);
}

int window_open_on_device(struct window *gate, size_t all_gather_bytes)
{
    struct device_context here = {0};
    size_t size = max_u64(gate->size, all_gather_bytes);
    TRY(gpu_cuda(&here.cuda));
    TRY(here.cuda->current_device(&here.device));
    TRY(nccl_comm_open(&gate->net, &gate->way));
    TRY(pages_reserve(&gate->host, size));
    TRY(open_stream(gate, &here));
    void *memory;
    int rc = here.cuda->device_new(&memory, size);
    if (rc != CKPT_OK)
        return fail_within(rc, "a window of %.0f MiB", (double)size / MIB);
    gate->way.memory = memory;
    return CKPT_OK;
}

void window_close(struct window *gate)
{
    nccl_comm_close(&gate->net);
    device_stream_close(&gate->way);
    pages_free(&gate->host);
    VEC_FREE(&gate->messages);
}

static int upload(struct window *gate, struct copy_batch *carrier, uint64_t at, size_t size)
{
    return copy_batch_copy(carrier, gate->way.memory + at, gate->host.data + at, size);
}

static int download(struct window *gate, struct copy_batch *carrier, uint64_t at, size_t size)
{
    return copy_batch_copy(carrier, gate->host.data + at, gate->way.memory + at, size);
}

static int settle(struct copy_batch *carrier)
{
    TRY(copy_batch_flush(carrier));
    return device_stream_drain(carrier->way);
}

int window_all_gather(void *arg, const void *send, void *receive, size_t size)
{
    struct window *gate = arg;
    size_t all = size * gate->comm.world_size;
    struct copy_batch carrier = {.way = &gate->way};
    TRY(device_stream_drain(&gate->way));
    memcpy(gate->host.data + all, send, size);
    TRY(upload(gate, &carrier, all, size));
    TRY(copy_batch_flush(&carrier));
    TRY(nccl_comm_all_gather(&gate->net, gate->way.memory + all, gate->way.memory, size));
    TRY(download(gate, &carrier, 0, all));
    TRY(settle(&carrier));
    memcpy(receive, gate->host.data, all);
    return CKPT_OK;
}

int window_prepare(struct window *gate, size_t most_legs, const struct device_context *origin)
{
    TRY(VEC_RESERVE(&gate->messages, most_legs));
    if (uses_nccl(gate) && origin->cuda && origin->device != gate->way.device)
        return fail(CKPT_EINVAL, "the pieces are on GPU %d, but the communicator is on GPU %d",
                    origin->device, gate->way.device);
    TRY(device_stream_drain(&gate->way));
    if (!origin->cuda)
        return pages_reserve(&gate->host, gate->size);
    TRY(open_stream(gate, origin));
    return device_stream_follow(&gate->way, origin->stream);
}

/* One lap on its way. */
struct round_transfer {
    struct window *gate;
    const struct schedule *path;
    const struct round *turn;
    const struct view_list *pieces;
    struct copy_batch carrier;
};

/* Whether the parcel goes to or comes from another rank by way of the device. */
static bool crosses_device(const struct round_transfer *job, const struct fragment *one)
{
    return uses_nccl(job->gate) && one->hub != job->path->rank;
}

/* Where a device piece finds its parcel, or leaves it. */
static uint8_t *nearest(const struct round_transfer *job, const struct fragment *one)
{
    return (crosses_device(job, one) ? job->gate->way.memory : job->gate->host.data) + one->at;
}

typedef int (*fragment_step)(struct round_transfer *job, const struct fragment *one,
                             const struct view *memory);

static int step_through(struct round_transfer *job, fragment_step step, bool crossing)
{
    for (size_t i = job->turn->parcels.first; i < job->turn->parcels.end; i++) {
        const struct fragment *each = &job->path->parcels.items[i];
        if (each->held->own_moves && crosses_device(job, each) == crossing)
            TRY(step(job, each, job->pieces->items[each->held->own]));
    }
    return copy_batch_flush(&job->carrier);
}

/* The window and its twin take turns, or the courier could make one copy of a row in each. */
static int each_own_fragment(struct round_transfer *job, fragment_step step)
{
    TRY(step_through(job, step, true));
    TRY(step_through(job, step, false));
    return device_stream_drain(&job->gate->way);
}

static int pack(struct round_transfer *job, const struct fragment *one, const struct view *memory)
{
    if (memory->on_device)
        return copy_batch_read(&job->carrier, memory, one->local, nearest(job, one), one->size);
    TRY(view_read(memory, one->local, job->gate->host.data + one->at, one->size));
    return crosses_device(job, one) ? upload(job->gate, &job->carrier, one->at, one->size)
                                    : CKPT_OK;
}

static int unpack_on_device(struct round_transfer *job, const struct fragment *one,
                            const struct view *memory)
{
    if (memory->on_device)
        return copy_batch_write(&job->carrier, memory, one->local, nearest(job, one), one->size);
    return crosses_device(job, one) ? download(job->gate, &job->carrier, one->at, one->size)
                                    : CKPT_OK;
}

static int unpack_on_host(struct round_transfer *job, const struct fragment *one,
                          const struct view *memory)
{
    return memory->on_device
               ? CKPT_OK
               : view_write(memory, one->local, job->gate->host.data + one->at, one->size);
}

/* Under NCCL, copies what a hub sends or has received. The messages to one team are one block. */
static int copy_writer_messages(struct round_transfer *job,
                                int (*copy)(struct window *, struct copy_batch *, uint64_t, size_t))
{
    const struct peer_message *last = NULL;
    for (size_t i = job->turn->legs.first; i < job->turn->legs.end && uses_nccl(job->gate); i++) {
        const struct peer_message *each = &job->path->legs.items[i];
        if (each->as_hub && (!last || last->at != each->at))
            TRY(copy(job->gate, &job->carrier, each->at, each->size));
        last = each;
    }
    return settle(&job->carrier);
}

/* NCCL cannot say which peer is missing, so the message names those that it might be. */
static int blame_peers(const ckpt_message *messages, size_t count, int status)
{
    enum {
        MOST_NAMED = 8
    };
    uint32_t named[MOST_NAMED];
    struct rank_list peers = {.items = named};
    struct buffer names = {0};
    size_t i = 0;
    for (; i < count && peers.count < MOST_NAMED; i++) {
        if (rank_list_find(&peers, messages[i].peer) < peers.count)
            continue;
        buffer_printf(&names, "%srank %" PRIu32, peers.count ? ", " : "", messages[i].peer);
        named[peers.count++] = messages[i].peer;
    }
    error_prefix("the exchange with %s%s failed", buffer_text(&names),
                 i < count ? " and more" : "");
    buffer_free(&names);
    return status;
}

static int exchange(struct round_transfer *job, enum direction way)
{
    struct window *gate = job->gate;
    uint8_t *memory = uses_nccl(gate) ? gate->way.memory : gate->host.data;
    ckpt_message *messages = gate->messages.items;
    size_t count = job->turn->legs.end - job->turn->legs.first;
    if (count == 0)
        return CKPT_OK;
    for (size_t i = 0; i < count; i++) {
        const struct peer_message *each = &job->path->legs.items[job->turn->legs.first + i];
        bool sends = each->as_hub == (way == FROM_WRITERS);
        messages[i] = (ckpt_message){each->peer, sends, memory + each->at, each->size};
    }
    ckpt_error_set(CKPT_EIO, "no reason was given");
    int rc = uses_nccl(gate) ? nccl_comm_exchange(&gate->net, messages, count)
                             : gate->comm.exchange(gate->comm.arg, messages, count);
    return rc == CKPT_OK ? rc : blame_peers(messages, count, rc);
}

static int before_exchange(struct round_transfer *job, enum direction way)
{
    return way == TO_WRITERS ? each_own_fragment(job, pack) : copy_writer_messages(job, upload);
}

static int after_exchange(struct round_transfer *job, enum direction way)
{
    if (way == TO_WRITERS)
        return copy_writer_messages(job, download);
    TRY(each_own_fragment(job, unpack_on_device));
    return each_own_fragment(job, unpack_on_host);
}

/* Copies that were queued before a failure must not outlast the call: they use the caller's memory.
 */
static void attempt(struct round_transfer *job,
                    int (*half)(struct round_transfer *, enum direction), enum direction way,
                    struct failure *own)
{
    if (own->status != CKPT_OK)
        return;
    int rc = failure_keep(own, half(job, way));
    if (rc != CKPT_OK && rc != CKPT_ETIMEDOUT)
        device_stream_drain(&job->gate->way);
}

int window_move(struct window *gate, const struct schedule *path, const struct round *turn,
                const struct view_list *pieces, enum direction way, struct failure *own)
{
    struct round_transfer job = {gate, path, turn, pieces, {.way = &gate->way}};
    attempt(&job, before_exchange, way, own);
    TRY(failure_keep(&gate->broken, exchange(&job, way)));
    attempt(&job, after_exchange, way, own);
    return CKPT_OK;
}

/* A place in a list of pieces, which steps through them a chunk at a time. */
struct piece_cursor {
    struct fingerprint *piece;
    uint64_t local;
};

static size_t size_at(struct piece_cursor mark)
{
    return min_u64(mark.piece->size - mark.local, CHUNK_BYTES);
}

static struct piece_cursor step_on(struct piece_cursor mark)
{
    mark.local += size_at(mark);
    return mark.local < mark.piece->size ? mark : (struct piece_cursor){mark.piece + 1, 0};
}

/* Brings as many chunks to the host as the window holds, and moves `mark` past them. */
static int fetch_chunks(struct window *gate, struct piece_cursor *mark,
                        const struct fingerprint *end)
{
    struct copy_batch carrier = {.way = &gate->way};
    for (size_t at = 0; mark->piece < end && at + size_at(*mark) <= gate->size;) {
        const struct view *memory = mark->piece->memory;
        size_t size = size_at(*mark);
        if (memory->on_device)
            TRY(copy_batch_read(&carrier, memory, mark->local, gate->host.data + at, size));
        else if (!view_direct(memory, 0))
            TRY(view_read(memory, mark->local, gate->host.data + at, size));
        at += size;
        *mark = step_on(*mark);
    }
    return settle(&carrier);
}

int window_fingerprint(struct window *gate, struct fingerprint *all, size_t count)
{
    for (struct piece_cursor mark = {all, 0}, fetched = mark;
         count > 0 && mark.piece < all + count;) {
        TRY(fetch_chunks(gate, &fetched, all + count));
        for (size_t at = 0; mark.piece != fetched.piece || mark.local != fetched.local;) {
            const uint8_t *direct = view_direct(mark.piece->memory, mark.local);
            mark.piece->sum =
                checksum_chain(mark.piece->sum,
                               checksum_of(direct ? direct : gate->host.data + at, size_at(mark)));
            at += size_at(mark);
            mark = step_on(mark);
        }
    }
    return CKPT_OK;
}

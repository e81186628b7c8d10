/* Packing fragments into the window, exchanging them with other ranks, and unpacking them. */
#include "engine/gather/window.h"

#include "engine/gpu/copy_batch.h"
#include "engine/manifest/manifest.h"

#include <inttypes.h>
#include <string.h>

static bool uses_nccl(const struct window *window)
{
    return window->nccl_comm.nccl != NULL;
}

static int open_stream(struct window *window, const struct device_context *device_context)
{
    TRY(device_stream_open(&window->stream, device_context, DEVICE_STREAM_FIRST_EVENT,
                           window->timeout_ms));
    TRY(pages_reserve(&window->host, window->size));
    device_stream_pin(&window->stream, &window->host);
    return CKPT_OK;
}

int window_open_on_device(struct window *window, size_t all_gather_bytes)
{
    struct device_context here = {0};
    size_t size = max_u64(window->size, all_gather_bytes);
    TRY(gpu_cuda(&here.cuda));
    TRY(here.cuda->current_device(&here.device));
    TRY(nccl_comm_open(&window->nccl_comm, &window->stream, &window->comm));
    TRY(pages_reserve(&window->host, size));
    TRY(open_stream(window, &here));
    void *memory;
    int rc = here.cuda->device_new(&memory, size);
    if (rc != CKPT_OK)
        return fail_within(rc, "a window of %.0f MiB", (double)size / MIB);
    window->stream.memory = memory;
    return CKPT_OK;
}

void window_close(struct window *window)
{
    nccl_comm_close(&window->nccl_comm);
    device_stream_close(&window->stream);
    pages_free(&window->host);
    VEC_FREE(&window->messages);
}

static int upload(struct window *window, struct copy_batch *batch, uint64_t at, size_t size)
{
    return copy_batch_copy(batch, window->stream.memory + at, window->host.data + at, size);
}

static int download(struct window *window, struct copy_batch *batch, uint64_t at, size_t size)
{
    return copy_batch_copy(batch, window->host.data + at, window->stream.memory + at, size);
}

static int flush_and_drain(struct copy_batch *batch)
{
    TRY(copy_batch_flush(batch));
    return device_stream_drain(batch->stream);
}

int window_all_gather(void *arg, const void *send, void *receive, size_t size)
{
    struct window *window = arg;
    size_t all = size * window->comm.world_size;
    struct copy_batch batch = {.stream = &window->stream};
    TRY(device_stream_drain(&window->stream));
    memcpy(window->host.data + all, send, size);
    TRY(upload(window, &batch, all, size));
    TRY(copy_batch_flush(&batch));
    TRY(nccl_comm_all_gather(&window->nccl_comm, window->stream.memory + all, window->stream.memory,
                             size));
    TRY(download(window, &batch, 0, all));
    TRY(flush_and_drain(&batch));
    memcpy(receive, window->host.data, all);
    return CKPT_OK;
}

int window_prepare(struct window *window, size_t most_messages,
                   const struct device_context *device_context)
{
    TRY(VEC_RESERVE(&window->messages, most_messages));
    if (uses_nccl(window) && device_context->cuda &&
        device_context->device != window->stream.device)
        return fail(CKPT_EINVAL, "the pieces are on GPU %d, but the communicator is on GPU %d",
                    device_context->device, window->stream.device);
    TRY(device_stream_drain(&window->stream));
    if (!device_context->cuda)
        return pages_reserve(&window->host, window->size);
    TRY(open_stream(window, device_context));
    return device_stream_follow(&window->stream, device_context->stream);
}

/* One round on its way. */
struct round_transfer {
    struct window *window;
    const struct schedule *schedule;
    const struct round *round;
    const struct view_list *pieces;
    struct copy_batch batch;
};

/* Whether the fragment goes to or comes from another rank by way of the device. */
static bool crosses_device(const struct round_transfer *transfer, const struct fragment *fragment)
{
    return uses_nccl(transfer->window) && fragment->writer != transfer->schedule->rank;
}

/* Where a device piece finds its fragment, or leaves it. */
static uint8_t *fragment_address(const struct round_transfer *transfer,
                                 const struct fragment *fragment)
{
    return (crosses_device(transfer, fragment) ? transfer->window->stream.memory
                                               : transfer->window->host.data) +
           fragment->at;
}

typedef int (*fragment_step)(struct round_transfer *transfer, const struct fragment *fragment,
                             const struct view *view);

static int step_through(struct round_transfer *transfer, fragment_step step, bool crossing)
{
    for (size_t i = transfer->round->fragments.first; i < transfer->round->fragments.end; i++) {
        const struct fragment *fragment = &transfer->schedule->fragments.items[i];
        if (fragment->shard->transfers_own && crosses_device(transfer, fragment) == crossing)
            TRY(step(transfer, fragment, transfer->pieces->items[fragment->shard->own]));
    }
    return copy_batch_flush(&transfer->batch);
}

/* The device block and the host block take turns, or the copy batch could join a row in one and a
 * row in the other into one copy. */
static int each_own_fragment(struct round_transfer *transfer, fragment_step step)
{
    TRY(step_through(transfer, step, true));
    TRY(step_through(transfer, step, false));
    return device_stream_drain(&transfer->window->stream);
}

static int pack(struct round_transfer *transfer, const struct fragment *fragment,
                const struct view *view)
{
    if (view->on_device)
        return copy_batch_read(&transfer->batch, view, fragment->local,
                               fragment_address(transfer, fragment), fragment->size);
    TRY(view_read(view, fragment->local, transfer->window->host.data + fragment->at,
                  fragment->size));
    return crosses_device(transfer, fragment)
               ? upload(transfer->window, &transfer->batch, fragment->at, fragment->size)
               : CKPT_OK;
}

static int unpack_on_device(struct round_transfer *transfer, const struct fragment *fragment,
                            const struct view *view)
{
    if (view->on_device)
        return copy_batch_write(&transfer->batch, view, fragment->local,
                                fragment_address(transfer, fragment), fragment->size);
    return crosses_device(transfer, fragment)
               ? download(transfer->window, &transfer->batch, fragment->at, fragment->size)
               : CKPT_OK;
}

static int unpack_on_host(struct round_transfer *transfer, const struct fragment *fragment,
                          const struct view *view)
{
    return view->on_device ? CKPT_OK
                           : view_write(view, fragment->local,
                                        transfer->window->host.data + fragment->at, fragment->size);
}

/* Under NCCL, copies what a writer sends or has received. The messages to one rank set are one
 * block. */
static int copy_writer_messages(struct round_transfer *transfer,
                                int (*copy)(struct window *, struct copy_batch *, uint64_t, size_t))
{
    const struct peer_message *last = NULL;
    for (size_t i = transfer->round->messages.first;
         i < transfer->round->messages.end && uses_nccl(transfer->window); i++) {
        const struct peer_message *message = &transfer->schedule->messages.items[i];
        if (message->as_writer && (!last || last->at != message->at))
            TRY(copy(transfer->window, &transfer->batch, message->at, message->size));
        last = message;
    }
    return flush_and_drain(&transfer->batch);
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

static int exchange(struct round_transfer *transfer, enum direction direction)
{
    struct window *window = transfer->window;
    uint8_t *memory = uses_nccl(window) ? window->stream.memory : window->host.data;
    ckpt_message *messages = window->messages.items;
    size_t count = transfer->round->messages.end - transfer->round->messages.first;
    if (count == 0)
        return CKPT_OK;
    for (size_t i = 0; i < count; i++) {
        const struct peer_message *message =
            &transfer->schedule->messages.items[transfer->round->messages.first + i];
        bool sends = message->as_writer == (direction == FROM_WRITERS);
        messages[i] = (ckpt_message){message->peer, sends, memory + message->at, message->size};
    }
    ckpt_error_set(CKPT_EIO, "no reason was given");
    int rc = uses_nccl(window) ? nccl_comm_exchange(&window->nccl_comm, messages, count)
                               : window->comm.exchange(window->comm.arg, messages, count);
    return rc == CKPT_OK ? rc : blame_peers(messages, count, rc);
}

int window_connect(struct window *window, const struct rank_list *writers)
{
    uint32_t rank = window->comm.rank, size = window->comm.world_size;
    if (!uses_nccl(window) || size == 1)
        return CKPT_OK;
    bool writes = rank_list_find(writers, rank) < writers->count;
    window->messages.count = 0;
    TRY(VEC_RESERVE(&window->messages, 2 * (writes ? size : writers->count)));
    ckpt_message *messages = window->messages.items;
    size_t count = 0;
    for (uint32_t i = 0; i < (writes ? size : writers->count); i++) {
        uint32_t peer = writes ? i : writers->items[i];
        for (uint32_t sends = 0; sends < 2 && peer != rank; sends++)
            messages[count++] =
                (ckpt_message){peer, sends, window->stream.memory + (sends ? rank : peer), 1};
    }
    int rc = nccl_comm_exchange(&window->nccl_comm, messages, count);
    if (rc == CKPT_OK)
        return rc;
    blame_peers(messages, count, rc);
    return window->comm.all_gather ? rc : failure_keep(&window->broken, rc);
}

static int before_exchange(struct round_transfer *transfer, enum direction direction)
{
    return direction == TO_WRITERS ? each_own_fragment(transfer, pack)
                                   : copy_writer_messages(transfer, upload);
}

static int after_exchange(struct round_transfer *transfer, enum direction direction)
{
    if (direction == TO_WRITERS)
        return copy_writer_messages(transfer, download);
    TRY(each_own_fragment(transfer, unpack_on_device));
    return each_own_fragment(transfer, unpack_on_host);
}

/* Copies that were queued before a failure must not outlast the call: they use the caller's memory.
 */
static void attempt(struct round_transfer *transfer,
                    int (*half)(struct round_transfer *, enum direction), enum direction direction,
                    struct failure *own)
{
    if (own->status != CKPT_OK)
        return;
    int rc = failure_keep(own, half(transfer, direction));
    if (rc != CKPT_OK && rc != CKPT_ETIMEDOUT)
        device_stream_drain(&transfer->window->stream);
}

int window_move(struct window *window, const struct schedule *schedule, const struct round *round,
                const struct view_list *pieces, enum direction direction, struct failure *own)
{
    struct round_transfer transfer = {window, schedule, round, pieces, {.stream = &window->stream}};
    attempt(&transfer, before_exchange, direction, own);
    TRY(failure_keep(&window->broken, exchange(&transfer, direction)));
    attempt(&transfer, after_exchange, direction, own);
    return CKPT_OK;
}

/* A place in a list of pieces, which steps through them a chunk at a time. */
struct piece_cursor {
    struct fingerprint *piece;
    uint64_t local;
};

static size_t size_at(struct piece_cursor cursor)
{
    return min_u64(cursor.piece->size - cursor.local, CHUNK_BYTES);
}

static struct piece_cursor step_on(struct piece_cursor cursor)
{
    cursor.local += size_at(cursor);
    return cursor.local < cursor.piece->size ? cursor : (struct piece_cursor){cursor.piece + 1, 0};
}

/* Brings as many chunks to the host as the window holds, and moves `cursor` past them. */
static int fetch_chunks(struct window *window, struct piece_cursor *cursor,
                        const struct fingerprint *end)
{
    struct copy_batch batch = {.stream = &window->stream};
    for (size_t at = 0; cursor->piece < end && at + size_at(*cursor) <= window->size;) {
        const struct view *view = cursor->piece->view;
        size_t size = size_at(*cursor);
        if (view->on_device)
            TRY(copy_batch_read(&batch, view, cursor->local, window->host.data + at, size));
        else if (!view_direct(view, 0))
            TRY(view_read(view, cursor->local, window->host.data + at, size));
        at += size;
        *cursor = step_on(*cursor);
    }
    return flush_and_drain(&batch);
}

int window_fingerprint(struct window *window, struct fingerprint *all, size_t count)
{
    for (struct piece_cursor cursor = {all, 0}, fetched = cursor;
         count > 0 && cursor.piece < all + count;) {
        TRY(fetch_chunks(window, &fetched, all + count));
        for (size_t at = 0; cursor.piece != fetched.piece || cursor.local != fetched.local;) {
            const uint8_t *direct = view_direct(cursor.piece->view, cursor.local);
            cursor.piece->sum = checksum_chain(
                cursor.piece->sum,
                checksum_of(direct ? direct : window->host.data + at, size_at(cursor)));
            at += size_at(cursor);
            cursor = step_on(cursor);
        }
    }
    return CKPT_OK;
}

#include "tests/simulation/comm.h"

#include "tests/simulation/world.h"

#include <inttypes.h>
#include <string.h>

struct endpoint;

void comm_leave(struct network *all, uint32_t rank)
{
    all->ranks[rank].gone = true;
    world_wake(all);
}

static void post(struct mailbox *box, const void *bytes, size_t size)
{
    buffer_put(&box->sent, &size, sizeof size);
    buffer_put(&box->sent, bytes, size);
}

static int take(struct endpoint *endpoint, struct mailbox *box, uint32_t sender, void *bytes,
                size_t size)
{
    while (box->taken == box->sent.size) {
        if (endpoint->all->ranks[sender].gone) {
            comm_leave(endpoint->all, endpoint->rank);
            return fail(CKPT_ETIMEDOUT, "rank %" PRIu32 " is gone", sender);
        }
        world_wait(endpoint->all, NEVER);
    }
    const uint8_t *message = box->sent.data + box->taken;
    require(memcmp(message, &size, sizeof size) == 0, "the ranks are out of step");
    memcpy(bytes, message + sizeof size, size);
    box->taken += sizeof size + size;
    return CKPT_OK;
}

static int check_connected(struct endpoint *endpoint)
{
    if (process_self()->dead)
        comm_leave(endpoint->all, endpoint->rank);
    return endpoint->gone ? fail(CKPT_ETIMEDOUT, "the communicator is broken") : CKPT_OK;
}

static int all_gather(void *arg, const void *send, void *receive, size_t size)
{
    struct endpoint *endpoint = arg;
    TRY(check_connected(endpoint));
    for (uint32_t rank = 0; rank < endpoint->world_size; rank++)
        post(&endpoint->all->ranks[rank].collectives[endpoint->rank], send, size);
    world_wake(endpoint->all);
    for (uint32_t rank = 0; rank < endpoint->world_size; rank++)
        TRY(take(endpoint, &endpoint->collectives[rank], rank, (uint8_t *)receive + rank * size,
                 size));
    return CKPT_OK;
}

static int fan_in(void *arg, const void *own, void *all, size_t size)
{
    struct endpoint *endpoint = arg;
    TRY(check_connected(endpoint));
    post(&endpoint->all->ranks[0].collectives[endpoint->rank], own, size);
    world_wake(endpoint->all);
    for (uint32_t rank = 0; all && rank < endpoint->world_size; rank++)
        TRY(take(endpoint, &endpoint->collectives[rank], rank, (uint8_t *)all + rank * size, size));
    return CKPT_OK;
}

static int fan_out(void *arg, const void *all, void *own, size_t size)
{
    struct endpoint *endpoint = arg;
    TRY(check_connected(endpoint));
    for (uint32_t rank = 0; all && rank < endpoint->world_size; rank++)
        post(&endpoint->all->ranks[rank].collectives[0], (const uint8_t *)all + rank * size, size);
    world_wake(endpoint->all);
    return take(endpoint, &endpoint->collectives[0], 0, own, size);
}

static int exchange(void *arg, const ckpt_message *messages, size_t count)
{
    struct endpoint *endpoint = arg;
    TRY(check_connected(endpoint));
    for (const ckpt_message *message = messages; message < messages + count; message++)
        if (message->sends)
            post(&endpoint->all->ranks[message->peer].messages[endpoint->rank], message->data,
                 message->size);
    world_wake(endpoint->all);
    for (const ckpt_message *message = messages; message < messages + count; message++)
        if (!message->sends)
            TRY(take(endpoint, &endpoint->messages[message->peer], message->peer, message->data,
                     message->size));
    return CKPT_OK;
}

ckpt_comm comm_join(struct network *all, uint32_t rank, uint32_t world_size)
{
    struct endpoint *endpoint = &all->ranks[rank];
    endpoint->all = all;
    endpoint->rank = rank;
    endpoint->world_size = world_size;
    bool fans = world_size % 3 == 0;
    return (ckpt_comm){.struct_size = sizeof(ckpt_comm),
                       .rank = rank,
                       .world_size = world_size,
                       .all_gather = all_gather,
                       .arg = endpoint,
                       .exchange = exchange,
                       .fan_in = fans ? fan_in : NULL,
                       .fan_out = fans ? fan_out : NULL};
}

void network_free(struct network *all)
{
    for (struct endpoint *endpoint = all->ranks; endpoint < all->ranks + MOST_RANKS; endpoint++) {
        for (uint32_t rank = 0; rank < MOST_RANKS; rank++) {
            buffer_free(&endpoint->collectives[rank].sent);
            buffer_free(&endpoint->messages[rank].sent);
        }
    }
}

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

static int take(struct endpoint *self, struct mailbox *box, uint32_t sender, void *bytes,
                size_t size)
{
    while (box->taken == box->sent.size) {
        if (self->all->ranks[sender].gone) {
            comm_leave(self->all, self->rank);
            return fail(CKPT_ETIMEDOUT, "rank %" PRIu32 " is gone", sender);
        }
        world_wait(self->all, NEVER);
    }
    const uint8_t *message = box->sent.data + box->taken;
    require(memcmp(message, &size, sizeof size) == 0, "the ranks are out of step");
    memcpy(bytes, message + sizeof size, size);
    box->taken += sizeof size + size;
    return CKPT_OK;
}

static int check_connected(struct endpoint *self)
{
    if (process_self()->dead)
        comm_leave(self->all, self->rank);
    return self->gone ? fail(CKPT_ETIMEDOUT, "the communicator is broken") : CKPT_OK;
}

static int all_gather(void *arg, const void *send, void *receive, size_t size)
{
    struct endpoint *self = arg;
    TRY(check_connected(self));
    for (uint32_t rank = 0; rank < self->world_size; rank++)
        post(&self->all->ranks[rank].collectives[self->rank], send, size);
    world_wake(self->all);
    for (uint32_t rank = 0; rank < self->world_size; rank++)
        TRY(take(self, &self->collectives[rank], rank, (uint8_t *)receive + rank * size, size));
    return CKPT_OK;
}

static int fan_in(void *arg, const void *own, void *all, size_t size)
{
    struct endpoint *self = arg;
    TRY(check_connected(self));
    post(&self->all->ranks[0].collectives[self->rank], own, size);
    world_wake(self->all);
    for (uint32_t rank = 0; all && rank < self->world_size; rank++)
        TRY(take(self, &self->collectives[rank], rank, (uint8_t *)all + rank * size, size));
    return CKPT_OK;
}

static int fan_out(void *arg, const void *all, void *own, size_t size)
{
    struct endpoint *self = arg;
    TRY(check_connected(self));
    for (uint32_t rank = 0; all && rank < self->world_size; rank++)
        post(&self->all->ranks[rank].collectives[0], (const uint8_t *)all + rank * size, size);
    world_wake(self->all);
    return take(self, &self->collectives[0], 0, own, size);
}

static int exchange(void *arg, const ckpt_message *messages, size_t count)
{
    struct endpoint *self = arg;
    TRY(check_connected(self));
    for (const ckpt_message *each = messages; each < messages + count; each++)
        if (each->sends)
            post(&self->all->ranks[each->peer].messages[self->rank], each->data, each->size);
    world_wake(self->all);
    for (const ckpt_message *each = messages; each < messages + count; each++)
        if (!each->sends)
            TRY(take(self, &self->messages[each->peer], each->peer, each->data, each->size));
    return CKPT_OK;
}

ckpt_comm comm_join(struct network *all, uint32_t rank, uint32_t world_size)
{
    struct endpoint *self = &all->ranks[rank];
    self->all = all;
    self->rank = rank;
    self->world_size = world_size;
    bool fans = world_size == MOST_RANKS;
    return (ckpt_comm){.struct_size = sizeof(ckpt_comm),
                       .rank = rank,
                       .world_size = world_size,
                       .all_gather = all_gather,
                       .arg = self,
                       .exchange = exchange,
                       .fan_in = fans ? fan_in : NULL,
                       .fan_out = fans ? fan_out : NULL};
}

void network_free(struct network *all)
{
    for (struct endpoint *each = all->ranks; each < all->ranks + MOST_RANKS; each++) {
        for (uint32_t rank = 0; rank < MOST_RANKS; rank++) {
            buffer_free(&each->collectives[rank].sent);
            buffer_free(&each->messages[rank].sent);
        }
    }
}

#include "engine/pipeline/packer.h"

#include "base/copy.h"
#include "base/pool.h"
#include "engine/chunk/pack.h"

#include <inttypes.h>
#include <string.h>

enum {
    LAST_PACK_BYTES = 8 << 20
};

struct pack {
    enum {
        PACK_FREE,
        PACK_FILLING,
        PACK_SEALED,
        PACK_WRITING
    } phase;
    struct pages *memory;
    struct pack_id id;
    size_t used;
    unsigned copying; /* encoders that have room in it and are still filling that */
    VEC(struct chunk *) rows;
};

struct packer {
    struct storage *io;
    struct workspace *space;
    struct meter *progress;
    uint64_t min_free_bytes;
    uint32_t started_s;

    struct worker_pool writers; /* its lock guards the rest */
    struct pack_id next;
    struct pack packs[MAX_PACK_BUFFERS];
    struct pack *lanes[PACK_CLASS_COUNT];
};

int packer_new(struct packer **out, struct storage *io, struct workspace *space,
               struct pack_id first, uint64_t min_free_bytes, struct meter *progress)
{
    struct packer *self = *out = mem_alloc(1, sizeof *self);
    if (!self)
        return CKPT_ENOMEM;
    self->io = io;
    self->space = space;
    self->progress = progress;
    self->min_free_bytes = min_free_bytes;
    self->started_s = (uint32_t)(clock_wall_ms() / 1000);
    self->next = first;
    worker_pool_init(&self->writers);
    for (size_t i = 0; i < COUNT_OF(self->packs); i++)
        self->packs[i].memory = &space->packs[i];
    return CKPT_OK;
}

int check_free_space(struct storage *io, uint64_t min_free_bytes, uint64_t size,
                     const cancel_flag *cancel)
{
    uint64_t free_bytes = UINT64_MAX;
    if (min_free_bytes > 0)
        TRY(storage_free_space(io, &free_bytes, cancel));
    if (free_bytes >= size && free_bytes - size >= min_free_bytes)
        return CKPT_OK;
    return fail(CKPT_ENOSPACE,
                "%s has %" PRIu64
                " bytes free, and the save may not take it below the floor of %" PRIu64,
                storage_traits(io)->address, free_bytes, min_free_bytes);
}

static int write_pack(struct packer *self, struct pack *full)
{
    size_t size = full->used + pack_overhead(full->rows.count);
    VEC_EACH (row, &full->rows)
        (*row)->pack.size = (uint32_t)size;
    struct buffer index = {0};
    int rc = pack_encode_index(&index, full->id, full->rows.items, full->rows.count);
    if (rc == CKPT_OK)
        memcpy(full->memory->data + full->used, index.data, index.size);
    buffer_free(&index);
    TRY(rc);
    const cancel_flag *cancel = &self->progress->cancel;
    TRY(check_free_space(self->io, self->min_free_bytes, size, cancel));
    TRY(storage_put(self->io, key_of_pack(full->id).text, &(ckpt_bytes){full->memory->data, size},
                    1, 0, cancel));
    self->progress->written_bytes += size;
    return CKPT_OK;
}

static struct pack *find_pack(struct packer *self, unsigned phase)
{
    for (unsigned i = 0; i < self->space->pack_buffers; i++)
        if (self->packs[i].phase == phase && self->packs[i].copying == 0)
            return &self->packs[i];
    return NULL;
}

static void *run_writer(void *arg)
{
    struct packer *self = arg;
    pthread_mutex_lock(&self->writers.lock);
    while (self->writers.first_failure.status == CKPT_OK) {
        struct pack *full = find_pack(self, PACK_SEALED);
        if (!full && self->writers.stop)
            break;
        if (!full) {
            pthread_cond_wait(&self->writers.changed, &self->writers.lock);
            continue;
        }
        full->phase = PACK_WRITING;
        pthread_mutex_unlock(&self->writers.lock);
        int rc = write_pack(self, full);
        pthread_mutex_lock(&self->writers.lock);
        failure_keep(&self->writers.first_failure, rc);
        full->phase = PACK_FREE;
        pthread_cond_broadcast(&self->writers.changed);
    }
    pthread_mutex_unlock(&self->writers.lock);
    return NULL;
}

static void seal(struct packer *self, struct pack **lane)
{
    (*lane)->phase = PACK_SEALED;
    *lane = NULL;
    unsigned most =
        (unsigned)min_u64(storage_traits(self->io)->concurrency, self->space->pack_buffers);
    failure_keep(&self->writers.first_failure,
                 worker_pool_add(&self->writers, most, run_writer, self));
    pthread_cond_broadcast(&self->writers.changed);
}

/* No encoding hides the time that the last packs take to write, so packs shrink towards the end.
 * That is worth a few more files only on a local disk. */
static uint64_t capacity_of(const struct packer *self, const struct pack *open)
{
    uint64_t full = self->space->pack_bytes;
    uint64_t total = self->progress->total_bytes, done = self->progress->done_bytes;
    if (!storage_traits(self->io)->local_folder)
        return full;
    return min_u64(full, max_u64(LAST_PACK_BYTES, (total - done + open->used) / 8));
}

/* Leaves `*lane` a pack with room for another chunk of this size. */
static int make_room(struct packer *self, struct pack **lane, size_t size)
{
    for (;;) {
        TRY(failure_raise(&self->writers.first_failure));
        struct pack *open = *lane;
        if (open &&
            open->used + size + pack_overhead(open->rows.count + 1) <= capacity_of(self, open))
            return CKPT_OK;
        if (open) {
            seal(self, lane);
        } else if ((open = find_pack(self, PACK_FREE))) {
            TRY(pages_reserve(open->memory, self->space->pack_bytes));
            open->phase = PACK_FILLING;
            open->id = self->next;
            open->used = open->rows.count = 0;
            self->next.number++;
            *lane = open;
        } else {
            pthread_cond_wait(&self->writers.changed, &self->writers.lock);
        }
    }
}

int packer_add(struct packer *self, struct chunk *row, const struct encoded *form,
               enum pack_class which)
{
    struct pack **lane = &self->lanes[which];
    pthread_mutex_lock(&self->writers.lock);
    int rc = make_room(self, lane, form->size);
    struct pack *open = *lane;
    if (rc == CKPT_OK)
        rc = VEC_PUSH(&open->rows, row);
    if (rc != CKPT_OK) {
        pthread_mutex_unlock(&self->writers.lock);
        return rc;
    }
    row->pack = (struct pack_ref){.id = open->id, .written_s = self->started_s};
    row->offset = (uint32_t)open->used;
    row->stored_size = (uint32_t)form->size;
    row->codec = form->codec;
    open->used += form->size;
    open->copying++;
    pthread_mutex_unlock(&self->writers.lock);

    uint8_t *room = open->memory->data + row->offset;
    for (size_t i = 0; i < form->part_count; room += form->parts[i++].size)
        copy_bulk(room, form->parts[i].data, form->parts[i].size);

    pthread_mutex_lock(&self->writers.lock);
    if (--open->copying == 0 && open->phase == PACK_SEALED)
        pthread_cond_broadcast(&self->writers.changed);
    pthread_mutex_unlock(&self->writers.lock);
    return CKPT_OK;
}

int packer_add_stored(struct packer *self, struct chunk *row, const struct chunk *source,
                      const uint8_t *stored, enum pack_class which)
{
    struct encoded form = {
        (enum codec_id)source->codec, source->stored_size, 1, {{stored, source->stored_size}}};
    return packer_add(self, row, &form, which);
}

int packer_finish(struct packer *self, int status)
{
    pthread_mutex_lock(&self->writers.lock);
    failure_keep(&self->writers.first_failure, status);
    for (size_t i = 0; status == CKPT_OK && i < COUNT_OF(self->lanes); i++)
        if (self->lanes[i])
            seal(self, &self->lanes[i]);
    pthread_mutex_unlock(&self->writers.lock);
    worker_pool_end(&self->writers); /* they write what is sealed before they heed the stop */

    int rc = failure_raise(&self->writers.first_failure);
    for (size_t i = 0; i < COUNT_OF(self->packs); i++)
        VEC_FREE(&self->packs[i].rows);
    mem_free(self);
    return rc;
}

#include "tests/simulation/harm.h"

#include "tests/simulation/tally.h"

struct harm {
    struct location location; /* a byte, or a whole pack */
    int64_t done_at, undone_at;
    struct buffer backup;
    unsigned later_saves; /* that were acknowledged, and need the place */
};

static struct {
    struct harm items[32];
    size_t count;
} harms;

void harms_clear(void)
{
    VEC_EACH (harm, &harms)
        buffer_free(&harm->backup);
    harms.count = 0;
}

static void note_sound(struct pack_id pack)
{
    VEC_EACH (harm, &harms)
        if (harm->undone_at == NEVER && pack_id_compare(&harm->location, &pack) == 0)
            harm->undone_at = world_now();
}

static struct harm *do_harm(struct location location)
{
    struct object_key key = key_of_pack(location.pack);
    struct file *pack = site_find(HOME, key.text);
    if (!pack || pack->rotten)
        return NULL;
    require(harms.count < COUNT_OF(harms.items), "there is too much harm");
    note_sound(location.pack); /* a put that was delayed may have brought it back */
    struct harm *done = &harms.items[harms.count++];
    *done = (struct harm){.location = location, .done_at = world_now(), .undone_at = NEVER};
    buffer_put(&done->backup, pack->bytes.data, pack->bytes.size);
    bool deletes = location.offset == WHOLE_PACK;
    world_trace(deletes ? "! deleted" : "! rotted", key.text, location.offset);
    tally(deletes ? PACK_DELETED : PACK_ROTS, true);
    if (deletes) {
        site_drop(HOME, key.text);
    } else {
        pack->bytes.data[location.offset] ^= 0xff;
        pack->rotten = true;
    }
    return done;
}

struct harm *harm_delete(struct pack_id pack)
{
    return do_harm((struct location){pack, WHOLE_PACK});
}

struct harm *harm_rot(struct location byte)
{
    return do_harm(byte);
}

void harm_undo(struct harm *done)
{
    struct object_key key = key_of_pack(done->location.pack);
    world_trace("! put back", key.text, 0);
    tally(PACK_PUT_BACK, true);
    site_put(HOME, key.text, &done->backup, NULL);
    note_sound(done->location.pack);
}

bool harm_was_done(void)
{
    return harms.count > 0;
}

bool harm_was_done_to(struct pack_id pack)
{
    VEC_EACH (harm, &harms)
        if (pack_id_compare(&harm->location, &pack) == 0)
            return true;
    return false;
}

bool harm_touches(const struct manifest *stored, int64_t since)
{
    VEC_EACH (harm, &harms)
        if (harm->undone_at >= since &&
            manifest_needs(stored, key_of_pack(harm->location.pack).text))
            return true;
    return false;
}

static bool breaks(const struct harm *done, const struct manifest *stored, int64_t since)
{
    const struct file *pack = site_find(HOME, key_of_pack(done->location.pack).text);
    if (done->done_at >= since || done->undone_at != NEVER || (pack && !pack->rotten))
        return false;
    for (const struct extent *extent = stored->chunks;
         extent < stored->chunks + stored->chunk_count; extent++)
        if (pack_id_compare(&extent->start, &done->location) == 0 &&
            (done->location.offset == WHOLE_PACK ||
             done->location.offset - extent->start.offset < extent->size))
            return true;
    return false;
}

bool harm_breaks(const struct manifest *stored, int64_t since)
{
    VEC_EACH (harm, &harms)
        if (breaks(harm, stored, since))
            return true;
    return false;
}

void harm_check_save(const struct manifest *stored)
{
    VEC_EACH (harm, &harms) {
        if (!breaks(harm, stored, stored->request->made_at))
            continue;
        struct object_key key = key_of_pack(harm->location.pack);
        require(harm->location.offset != WHOLE_PACK,
                "a save was acknowledged, and needs %s, which was gone before it began", key.text);
        require(++harm->later_saves < MOST_SAVES_ON_ROT, "%d saves have reused the rot in %s",
                MOST_SAVES_ON_ROT, key.text);
    }
}

#include "tests/simulation/harm.h"

#include "tests/simulation/tally.h"

struct harm {
    struct location place; /* a byte, or a whole pack */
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
    VEC_EACH (each, &harms)
        buffer_free(&each->backup);
    harms.count = 0;
}

static void note_sound(struct pack_id pack)
{
    VEC_EACH (each, &harms)
        if (each->undone_at == NEVER && pack_id_compare(&each->place, &pack) == 0)
            each->undone_at = world_now();
}

static struct harm *do_harm(struct location place)
{
    struct object_key key = key_of_pack(place.pack);
    struct file *pack = site_find(HOME, key.text);
    if (!pack || pack->rotten)
        return NULL;
    require(harms.count < COUNT_OF(harms.items), "there is too much harm");
    note_sound(place.pack); /* a put that was delayed may have brought it back */
    struct harm *done = &harms.items[harms.count++];
    *done = (struct harm){.place = place, .done_at = world_now(), .undone_at = NEVER};
    buffer_put(&done->backup, pack->bytes.data, pack->bytes.size);
    bool deletes = place.offset == WHOLE_PACK;
    world_trace(deletes ? "! deleted" : "! rotted", key.text, place.offset);
    tally(deletes ? PACK_DELETED : PACK_ROTS, true);
    if (deletes) {
        site_drop(HOME, key.text);
    } else {
        pack->bytes.data[place.offset] ^= 0xff;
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
    struct object_key key = key_of_pack(done->place.pack);
    world_trace("! put back", key.text, 0);
    tally(PACK_PUT_BACK, true);
    site_put(HOME, key.text, &done->backup, NULL);
    note_sound(done->place.pack);
}

bool harm_was_done(void)
{
    return harms.count > 0;
}

bool harm_was_done_to(struct pack_id pack)
{
    VEC_EACH (each, &harms)
        if (pack_id_compare(&each->place, &pack) == 0)
            return true;
    return false;
}

bool harm_touches(const struct manifest *stored, int64_t since)
{
    VEC_EACH (each, &harms)
        if (each->undone_at >= since && manifest_needs(stored, key_of_pack(each->place.pack).text))
            return true;
    return false;
}

static bool breaks(const struct harm *done, const struct manifest *stored, int64_t since)
{
    const struct file *pack = site_find(HOME, key_of_pack(done->place.pack).text);
    if (done->done_at >= since || done->undone_at != NEVER || (pack && !pack->rotten))
        return false;
    for (const struct extent *each = stored->chunks; each < stored->chunks + stored->chunk_count;
         each++)
        if (pack_id_compare(&each->start, &done->place) == 0 &&
            (done->place.offset == WHOLE_PACK ||
             done->place.offset - each->start.offset < each->size))
            return true;
    return false;
}

bool harm_breaks(const struct manifest *stored, int64_t since)
{
    VEC_EACH (each, &harms)
        if (breaks(each, stored, since))
            return true;
    return false;
}

void harm_check_save(const struct manifest *stored)
{
    VEC_EACH (each, &harms) {
        if (!breaks(each, stored, stored->asked->made_at))
            continue;
        struct object_key key = key_of_pack(each->place.pack);
        require(each->place.offset != WHOLE_PACK,
                "a save was acknowledged, and needs %s, which was gone before it began", key.text);
        require(++each->later_saves < MOST_SAVES_ON_ROT, "%d saves have reused the rot in %s",
                MOST_SAVES_ON_ROT, key.text);
    }
}

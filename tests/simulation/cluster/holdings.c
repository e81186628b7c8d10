#include "tests/simulation/cluster/holdings.h"

#include "tests/simulation/tally.h"

#include <string.h>

enum {
    SLOT_SIZE = 4 /* the checkpoints of one step that share a keep-last slot */
};

static VEC(struct holding) holdings;
static uint64_t mirror_durable_to;
static struct keeping mirror_rules; /* as its log has them */
static bool were_harmed, mirror_has_own_rules;

void holdings_clear(void)
{
    VEC_EACH (holding, &holdings)
        mem_free(holding->packs);
    VEC_FREE(&holdings);
    mirror_durable_to = 0;
    mirror_rules = (struct keeping){0};
    were_harmed = mirror_has_own_rules = false;
    for (enum site site = MIRROR; site < SITES; site++)
        site_clear(site);
}

static bool is_at(const struct holding *holding, enum site where)
{
    return holding->where == where && holding->until == NEVER;
}

void holdings_wipe(enum site where)
{
    world_trace("! wiped", "", where);
    tally(DISK_WIPED, holdings_at(where, 0));
    site_clear(where);
    VEC_EACH (holding, &holdings)
        if (is_at(holding, where))
            holding->until = world_now();
    VEC_EACH (launch, &facts.launches)
        launch->has_lost_disk |= launch->disks >> where & 1;
}

/* ---- Questions ---- */

const struct holding *holdings_at(enum site where, size_t index)
{
    VEC_EACH (holding, &holdings)
        if (is_at(holding, where) && index-- == 0)
            return holding;
    return NULL;
}

const struct holding *holding_of(enum site where, const struct version *version)
{
    VEC_EACH (holding, &holdings)
        if (is_at(holding, where) && holding->version == version &&
            (!holding->is_held || summary_is_share(&holding->summary)))
            return holding;
    return NULL;
}

static bool is_mirrors_copy(const struct holding *holding)
{
    return holding->where == MIRROR && holding->version && !holding->is_held;
}

bool holdings_have_mirrored(const struct version *version)
{
    VEC_EACH (holding, &holdings)
        if (is_mirrors_copy(holding) && holding->version == version && holding->pack_count > 0 &&
            holding->record <= mirror_durable_to)
            return true;
    return false;
}

static bool is_before(const struct summary *a, const struct summary *b)
{
    return a->generation != b->generation ? a->generation < b->generation
           : a->step != b->step           ? a->step < b->step
                                          : a->revision < b->revision;
}

const struct holding *holdings_mirror_latest(void)
{
    const struct holding *latest = NULL;
    VEC_EACH (holding, &holdings)
        if (is_mirrors_copy(holding) && holding->until == NEVER &&
            (!latest || !is_before(&holding->summary, &latest->summary)))
            latest = holding;
    return latest;
}

bool holdings_mirror_has_left(const struct version *version)
{
    VEC_EACH (holding, &holdings)
        if (is_mirrors_copy(holding) && holding->version != version &&
            !version_descends(version, holding->version))
            return true;
    return false;
}

static bool uses(const struct holding *holding, struct pack_id pack)
{
    for (size_t i = 0; i < holding->pack_count; i++)
        if (pack_id_compare(&holding->packs[i].id, &pack) == 0)
            return true;
    return false;
}

bool holdings_need(enum site where, const char *key)
{
    struct save_object name = key_parse_save_object(key);
    VEC_EACH (holding, &holdings)
        if (is_at(holding, where) &&
            (name.kind == SAVE_PACK ? uses(holding, name.pack)
                                    : (name.kind == SAVE_ROOT || name.kind == SAVE_PART) &&
                                          uid_equal(holding->save, name.pack.save)))
            return true;
    return false;
}

/* ---- Harm ---- */

static void note_harm(struct holding *holding)
{
    for (size_t i = 0; i < holding->pack_count; i++)
        if (holding->harmed_at == NEVER &&
            !site_find(holding->where, key_of_pack(holding->packs[i].id).text))
            holding->harmed_at = world_now();
}

void holdings_lose_pack(void)
{
    const struct file *pack = site_any(MIRROR, "/pack-");
    if (!pack)
        return;
    struct object_key key = pack->key;
    world_trace("! deleted", key.text, MIRROR);
    site_drop(MIRROR, key.text);
    were_harmed = true;
    VEC_EACH (holding, &holdings)
        if (is_at(holding, MIRROR))
            note_harm(holding);
}

bool holdings_were_harmed(void)
{
    return were_harmed;
}

/* ---- Checking a record ---- */

/* The mirror must hold what takes a checkpoint's place. For a disk it is enough that every node has
 * had its share. */
static bool can_take_slot(enum site where, const struct version *version)
{
    unsigned disks = version->save->launch->disks;
    return where == MIRROR ? holding_of(MIRROR, version) != NULL
                           : (version->reached & disks) == disks;
}

static bool is_among_last(enum site where, const struct version *version, int64_t count)
{
    uint64_t steps = 0;
    int64_t room = SLOT_SIZE;
    VEC_EACH (other, &facts.versions) {
        if (other == version || version_descends(version, other) || !can_take_slot(where, other))
            continue;
        steps |= UINT64_C(1) << other->save->step % 64;
        room -= other->save->step == version->save->step;
    }
    return room > 0 && __builtin_popcountll(steps) < count;
}

/* Only its own job's later saves are sure to know of a late metric that the mirror lacks. */
static bool knows_loss(enum site where, const struct version *version, const struct launch *remover)
{
    const struct attempt *save = version->save;
    return !save->is_scored_late || (where == MIRROR && version->is_scored_in_mirror) ||
           (save->has_been_scored && save->acknowledged && remover == save->launch &&
            !launch_has_rival(remover));
}

/* A job that lacks its other nodes keeps a held share only until it has passed its step. */
static bool has_been_passed(const struct holding *share, const struct launch *remover)
{
    const struct attempt *save = share->version->save;
    VEC_EACH (other, &facts.versions)
        if (other->save->launch == remover && other->save->step > save->step &&
            can_take_slot(share->where, other))
            return save->launch->has_lost_disk || save->launch->disks & ~remover->disks;
    return false;
}

static void check_removal(const struct holding *removed, const struct launch *remover)
{
    const struct version *version = removed->version;
    enum site where = removed->where;
    if (!version || version->condemned_at != NEVER ||
        (where == MIRROR ? removed->is_held : version->acknowledged_at == NEVER))
        return;
    if (removed->is_held && has_been_passed(removed, remover))
        return;
    tally(MIRROR_ROTATES, where == MIRROR);
    tally(SHARE_ROTATES, summary_is_share(&removed->summary));
    struct keeping rules = where == MIRROR ? mirror_rules : facts.rules;
    require(rules.last > 0 && !is_among_last(where, version, rules.last),
            "site %d removed step %d, which is among the last", where, version_step(version));
    require(!version_is_among_best(version, rules.lowest) || !knows_loss(where, version, remover),
            "site %d removed step %d, which is among the best", where, version_step(version));
}

static void check_latest(const struct version *before)
{
    const struct holding *latest = holdings_mirror_latest();
    if (!before || before->condemned_at != NEVER || (latest && latest->version == before))
        return;
    require(latest, "the mirror's latest, step %d, was erased", version_step(before));
    require(version_may_succeed(latest->version, before),
            "the mirror's latest went from step %d to step %d of a stale disk",
            version_step(before), version_step(latest->version));
}

/* Until a job has given the mirror its policy, that follows the run's, which may be none. */
static void check_policy(enum site where, struct policy policy, enum policy_source source)
{
    struct keeping given = keeping_of(policy);
    bool is_mirror = where == MIRROR;
    bool is_final = keeping_equal(given, is_mirror ? facts.mirror_rules : facts.rules);
    require(is_final || (is_mirror && (keeping_equal(given, mirror_rules) ||
                                       (mirror_rules.last == 0 && !mirror_has_own_rules &&
                                        keeping_equal(given, facts.rules)))),
            "site %d was given a policy that no job has", where);
    mirror_rules = is_mirror ? given : mirror_rules;
    mirror_has_own_rules |= is_mirror && source == POLICY_OWN;
}

static void check_overtaken(const struct version *version, const struct launch *claimant)
{
    require(claimant->resumed != version, "a job took step %d, which it resumed, for a rival's",
            version_step(version));
}

static void note_loss(enum site where, struct version *version, struct metric_set metrics)
{
    if (!version || metrics.count == 0 || strcmp(metrics.items->name, "loss") != 0)
        return;
    version->has_other_loss |= metrics.items->value != version->save->loss;
    version->is_scored_in_mirror |= where == MIRROR;
}

static void tally_commit(const struct holding *added, const struct process *sender)
{
    bool is_running = false;
    VEC_EACH (launch, &facts.launches)
        is_running |= launch->granted_at && launch->ended_at == NEVER;
    tally(DELIVERED, !added->version);
    if (!added->version || added->pack_count == 0)
        return;
    bool has_nodes = __builtin_popcount(added->version->save->launch->disks) > 1;
    tally(DRAIN_COMMITS, !sender->job && has_nodes);
    tally(DRAIN_BESIDE_JOB, !sender->job && is_running);
    tally(MIRRORED_EARLY, sender->job && has_nodes && added->version->acknowledged_at == NEVER);
}

/* ---- Applying it ---- */

static void end_held(enum site where, struct uid save, bool commits, const struct launch *remover)
{
    VEC_EACH (holding, &holdings) {
        if (!is_at(holding, where) || !holding->is_held || !uid_equal(holding->save, save))
            continue;
        holding->until = world_now();
        if (!commits && summary_is_share(&holding->summary))
            check_removal(holding, remover);
    }
}

static struct holding *find_committed(enum site where, struct uid id)
{
    VEC_EACH (holding, &holdings)
        if (is_at(holding, where) && !holding->is_held && uid_equal(holding->summary.id, id))
            return holding;
    return NULL;
}

static void add(enum site where, const struct record *record, const struct process *sender)
{
    const struct summary *summary = &record->description.summary;
    struct holding added = {.where = where,
                            .save = record->save,
                            .summary = *summary,
                            .packs = mem_alloc(record->pack_count + 1, sizeof *added.packs),
                            .pack_count = record->pack_count,
                            .record = record->number,
                            .since = world_now(),
                            .until = NEVER,
                            .harmed_at = NEVER,
                            .is_held = record->kind == RECORD_HOLD};
    require(added.packs, "out of memory");
    for (size_t i = 0; i < record->pack_count; i++) {
        added.packs[i] = record->packs[i];
        tally(NODES_REUSE, where != MIRROR && summary_is_share(summary) &&
                               !uid_equal(added.packs[i].id.save, record->save));
    }
    note_harm(&added);
    require(added.harmed_at == NEVER || (where == MIRROR && were_harmed),
            "site %d committed without a pack", where);
    if (!*summary->attachment) {
        added.version = version_see(summary->id, summary->metrics.items, summary->metrics.count);
        added.version->reached |= 1u << where;
        note_loss(where, added.is_held ? NULL : added.version, summary->metrics);
    }
    struct holding *replaced = added.is_held ? NULL : find_committed(where, summary->id);
    if (replaced) {
        require(record->replaces, "site %d committed one id twice", where);
        tally(SENT_AGAIN, replaced->harmed_at != NEVER && replaced->version);
        replaced->until = world_now();
        added.summary = replaced->summary;
    }
    if (where == MIRROR && !added.is_held)
        tally_commit(&added, sender);
    require(VEC_PUSH(&holdings, added) == CKPT_OK, "out of memory");
}

static void describe(struct buffer *text, struct uid id)
{
    const struct version *version = version_find(id);
    buffer_printf(text, " %.6s@%d", uid_hex(id).text, version_step(version));
}

static void trace(enum site where, const struct record *record)
{
    const struct summary *summary = &record->description.summary;
    struct buffer text = {0};
    buffer_printf(&text, "generation %d", (int)max_u64(record->generation, summary->generation));
    if (uid_is_set(summary->id))
        describe(&text, *summary->attachment ? summary->parent : summary->id);
    buffer_printf(&text, "%s, naming", uid_is_set(summary->id) ? summary->attachment : "");
    for (size_t i = 0; i < record->id_count; i++)
        describe(&text, record->ids[i]);
    for (size_t i = 0; i < record->superseded_count; i++)
        describe(&text, record->superseded[i]);
    buffer_printf(&text, ", at site");
    world_trace("  of", buffer_text(&text), where);
    buffer_free(&text);
}

void holdings_see_record(enum site where, const struct record *record, const struct process *sender)
{
    struct launch *launch = (struct launch *)sender->job;
    const struct holding *latest = holdings_mirror_latest();
    const struct version *before = latest ? latest->version : NULL;
    bool commits = record->kind == RECORD_COMMIT;
    facts.record_count++;
    if (where == MIRROR && record->kind == RECORD_BEGIN && uid_is_set(record->claim)) {
        require(launch, "a process that is no job has claimed a generation");
        launch->granted_at = record->number;
    }
    require(record->kind != RECORD_DAMAGE || (where == MIRROR && were_harmed),
            "site %d recorded damage that nobody had done", where);
    if (record->sets_policy)
        check_policy(where, record->policy, record->policy_source);
    if (commits || record->kind == RECORD_ABORT)
        end_held(where, record->save, commits, launch);
    if (commits || record->kind == RECORD_HOLD)
        add(where, record, sender);
    trace(where, record);
    const struct version *added = commits ? version_find(record->description.summary.id) : NULL;
    const struct launch *remover = added && where == MIRROR ? added->save->launch : launch;
    for (size_t i = 0; i < record->superseded_count; i++)
        end_held(where, record->superseded[i], false, remover);
    for (size_t i = 0; i < record->id_count; i++) {
        struct holding *named = find_committed(where, record->ids[i]);
        if (where == MIRROR && record->kind == RECORD_MIRROR)
            check_overtaken(version_find(record->ids[i]), launch);
        if (record->kind == RECORD_UPDATE)
            note_loss(where, version_find(record->ids[i]), record->metrics);
        if (named && (commits || record->kind == RECORD_REMOVE)) {
            named->until = world_now();
            check_removal(named, remover);
        }
    }
    check_latest(before);
}

void holdings_see_sync(enum site where, uint64_t number)
{
    if (where == MIRROR)
        mirror_durable_to = max_u64(mirror_durable_to, number);
}

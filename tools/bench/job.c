/* One job of any size, which saves, loads, and prints what that cost as JSON.
 *
 *     job FOLDER RANKS TENSORS ELEMENTS STAGING_MIB [NODE_RANKS SHIFT]
 *
 * With NODE_RANKS, that many ranks share each node's folder, and the run has a mirror. With a SHIFT
 * of 0 the job only saves. With more it only resumes, each rank that many nodes further on, so that
 * as many nodes are replaced.
 *
 * Ranks are threads, each with a store handle of its own behind a backend that counts. The values
 * are made and checked on the fly, so the job's memory is the engine's. */
#include <chunkpoint/backend.h>
#include <chunkpoint/chunkpoint.h>
#include <inttypes.h>
#include <limits.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <time.h>

enum {
    REQUESTS,
    POLLS, /* requests whose number follows the time spent waiting for other ranks */
    MIRROR_REQUESTS,
    MIRROR_POLLS,
    WRITTEN,
    READ,
    RECEIVED, /* from the communicator */
    SENT,
    COUNTERS
};

enum {
    MOST_REMEMBERED = 64 /* of the keys that may be polled; later ones all count as new */
};

struct counted_store {
    struct member *member;
    bool is_mirror;
    void *files; /* the wrapped backend */
    pthread_mutex_t lock;
    uint64_t asked[MOST_REMEMBERED];
    size_t asked_count;
};

/* A copy of a message that its peer has yet to receive. */
struct letter {
    struct letter *next;
    uint32_t sender;
    char bytes[];
};

struct member {
    pthread_t thread;
    uint32_t rank;
    struct counted_store disk, mirror;
    const void *sending;
    void *mailbox; /* for a fan, to rank 0 and back */
    sem_t answered;
    struct letter *inbox; /* oldest first, under job.inboxes */
    pthread_cond_t delivered;
    _Atomic uint64_t counts[COUNTERS];
    double seconds[2];
};

static struct {
    const char *folder;
    uint32_t ranks, node_ranks, shift;
    int64_t tensors, elements, staging_mib;
    struct member *members;
    pthread_barrier_t barrier;
    atomic_uint asking;
    sem_t all_asked;
    pthread_mutex_t inboxes;
    ckpt_backend_ops files;
    void *files_arg;
} job = {.inboxes = PTHREAD_MUTEX_INITIALIZER, .files.struct_size = sizeof(ckpt_backend_ops)};

static void require(int status)
{
    if (status == CKPT_OK)
        return;
    fprintf(stderr, "job: %s\n", ckpt_error_message());
    _Exit(1);
}

/* ---- The counting backend, at counted://RANK and counted://mirror/RANK ---- */

/* Whether this rank has asked this store about the key before. It goes by an FNV-1a hash. */
static bool is_repeated(struct counted_store *store, const char *key)
{
    uint64_t hash = 0xcbf29ce484222325;
    for (const char *at = key; *at; at++)
        hash = (hash ^ (unsigned char)*at) * 0x100000001b3;
    pthread_mutex_lock(&store->lock);
    size_t found = 0;
    while (found < store->asked_count && store->asked[found] != hash)
        found++;
    bool is_new = found == store->asked_count;
    if (is_new && found < MOST_REMEMBERED)
        store->asked[store->asked_count++] = hash;
    pthread_mutex_unlock(&store->lock);
    return !is_new;
}

/* With a mirror, ranks also wait by looking at a log or a listing again and again. */
static void *count(struct counted_store *store, const char *key, bool lists)
{
    bool polls = strstr(key, "signals/") || strstr(key, "/alive-");
    if (job.node_ranks && (strstr(key, "log/") == key || lists))
        polls |= is_repeated(store, key);
    if (store->is_mirror)
        store->member->counts[polls ? MIRROR_POLLS : MIRROR_REQUESTS]++;
    else
        store->member->counts[polls ? POLLS : REQUESTS]++;
    return store->files;
}

static int counted_open(void **self, ckpt_backend_traits *traits, const char *address, void *arg,
                        const ckpt_call *call)
{
    (void)arg;
    struct member *member = &job.members[strtoul(strrchr(address, '/') + 1, NULL, 10)];
    bool is_mirror = strstr(address, "/mirror/");
    struct counted_store *store = *self = is_mirror ? &member->mirror : &member->disk;
    *store = (struct counted_store){
        .member = member, .is_mirror = is_mirror, .lock = PTHREAD_MUTEX_INITIALIZER};
    char folder[PATH_MAX];
    if (is_mirror)
        snprintf(folder, sizeof folder, "%s/mirror", job.folder);
    else if (job.node_ranks)
        snprintf(folder, sizeof folder, "%s/node-%" PRIu32, job.folder,
                 job.shift + member->rank / job.node_ranks);
    else
        snprintf(folder, sizeof folder, "%s", job.folder);
    int rc = job.files.open(&store->files, traits, folder, job.files_arg, call);
    if (is_mirror)
        traits->local_folder = NULL;
    return rc;
}

static void counted_close(void *self)
{
    job.files.close(((struct counted_store *)self)->files);
}

static int counted_put(void *self, const char *key, const ckpt_bytes *parts, size_t part_count,
                       unsigned flags, const ckpt_call *call)
{
    struct counted_store *store = self;
    for (size_t i = 0; i < part_count; i++)
        store->member->counts[WRITTEN] += parts[i].size;
    return job.files.put(count(store, key, false), key, parts, part_count, flags, call);
}

static int counted_get(void *self, const char *key, uint64_t offset, void *bytes, size_t size,
                       size_t *got, const ckpt_call *call)
{
    struct counted_store *store = self;
    int rc = job.files.get(count(store, key, false), key, offset, bytes, size, got, call);
    store->member->counts[READ] += rc == CKPT_OK ? *got : 0;
    return rc;
}

static int counted_stat(void *self, const char *key, uint64_t *size, const ckpt_call *call)
{
    return job.files.stat(count(self, key, false), key, size, call);
}

static int counted_list(void *self, const char *prefix, const char *after, ckpt_list_fn found,
                        void *arg, const ckpt_call *call)
{
    return job.files.list(count(self, prefix, true), prefix, after, found, arg, call);
}

static int counted_remove(void *self, const char *const *keys, size_t key_count,
                          const ckpt_call *call)
{
    return job.files.remove(count(self, keys[0], false), keys, key_count, call);
}

static int counted_sync(void *self, const char *key, const ckpt_call *call)
{
    return job.files.sync(count(self, key, false), key, call);
}

/* ---- The ranks ---- */

/* A communicator must have this, though a run that does not gather uses only the fan. */
static int all_gather(void *arg, const void *send, void *receive, size_t size)
{
    struct member *member = arg;
    member->sending = send;
    pthread_barrier_wait(&job.barrier);
    for (uint32_t rank = 0; rank < job.ranks; rank++)
        memcpy((char *)receive + rank * size, job.members[rank].sending, size);
    member->counts[RECEIVED] += job.ranks * size;
    member->counts[SENT] += size;
    pthread_barrier_wait(&job.barrier);
    return CKPT_OK;
}

static int fan_in(void *arg, const void *own, void *all, size_t size)
{
    struct member *member = arg;
    member->mailbox = realloc(member->mailbox, size);
    if (!member->mailbox)
        abort();
    memcpy(member->mailbox, own, size);
    member->counts[SENT] += size;
    if (++job.asking == job.ranks)
        sem_post(&job.all_asked);
    if (!all)
        return CKPT_OK;
    sem_wait(&job.all_asked);
    job.asking = 0;
    for (uint32_t rank = 0; rank < job.ranks; rank++)
        memcpy((char *)all + rank * size, job.members[rank].mailbox, size);
    member->counts[RECEIVED] += job.ranks * size;
    return CKPT_OK;
}

static int fan_out(void *arg, const void *all, void *own, size_t size)
{
    struct member *member = arg;
    for (uint32_t rank = 0; all && rank < job.ranks; rank++) {
        memcpy(job.members[rank].mailbox, (const char *)all + rank * size, size);
        sem_post(&job.members[rank].answered);
    }
    member->counts[SENT] += all ? job.ranks * size : 0;
    sem_wait(&member->answered);
    memcpy(own, member->mailbox, size);
    member->counts[RECEIVED] += size;
    return CKPT_OK;
}

/* Where the first letter from `sender` is linked, or else the end of the inbox. */
static struct letter **find_letter(struct member *member, uint32_t sender)
{
    struct letter **link = &member->inbox;
    while (*link && (*link)->sender != sender)
        link = &(*link)->next;
    return link;
}

static void send_message(struct member *member, const ckpt_message *message)
{
    struct member *peer = &job.members[message->peer];
    struct letter *letter = calloc(1, sizeof *letter + message->size);
    if (!letter)
        abort();
    letter->sender = member->rank;
    memcpy(letter->bytes, message->data, message->size);
    pthread_mutex_lock(&job.inboxes);
    *find_letter(peer, UINT32_MAX) = letter;
    pthread_mutex_unlock(&job.inboxes);
    pthread_cond_signal(&peer->delivered);
    member->counts[SENT] += message->size;
}

static void receive_message(struct member *member, const ckpt_message *message)
{
    struct letter **link;
    pthread_mutex_lock(&job.inboxes);
    while (!*(link = find_letter(member, message->peer)))
        pthread_cond_wait(&member->delivered, &job.inboxes);
    struct letter *letter = *link;
    *link = letter->next;
    pthread_mutex_unlock(&job.inboxes);
    memcpy(message->data, letter->bytes, message->size);
    free(letter);
    member->counts[RECEIVED] += message->size;
}

static int exchange(void *arg, const ckpt_message *messages, size_t message_count)
{
    for (size_t i = 0; i < message_count; i++)
        if (messages[i].sends)
            send_message(arg, &messages[i]);
    for (size_t i = 0; i < message_count; i++)
        if (!messages[i].sends)
            receive_message(arg, &messages[i]);
    return CKPT_OK;
}

/* Floats with a few exponents and a random fraction, which compress about as weights do. */
static uint32_t value_at(uint64_t index)
{
    uint64_t mixed = index * 0x9e3779b97f4a7c15;
    mixed = (mixed ^ mixed >> 29) * 0xbf58476d1ce4e5b9;
    return ((uint32_t)(mixed >> 32) & 0x83ffffff) | 0x3c000000;
}

typedef uint32_t unaligned_u32 __attribute__((aligned(1)));

/* `arg` points at the index of the shard's first value among all the job's. */
static int make_values(void *arg, uint64_t offset, void *bytes, size_t size)
{
    uint64_t first = *(uint64_t *)arg + offset / 4;
    for (size_t i = 0; i < size / 4; i++)
        ((unaligned_u32 *)bytes)[i] = value_at(first + i);
    return CKPT_OK;
}

static int check_values(void *arg, uint64_t offset, void *bytes, size_t size)
{
    uint64_t first = *(uint64_t *)arg + offset / 4;
    uint32_t wrong = 0;
    for (size_t i = 0; i < size / 4; i++)
        wrong |= ((unaligned_u32 *)bytes)[i] ^ value_at(first + i);
    return wrong ? ckpt_error_set(CKPT_EIO, "the values came back wrong") : CKPT_OK;
}

struct shard {
    char name[40];
    uint64_t first_value;
};

static ckpt_piece describe(struct shard *own, uint32_t rank, int64_t tensor, ckpt_stream_fn stream)
{
    int64_t first = job.elements * rank / job.ranks;
    snprintf(own->name, sizeof own->name, "layers.%" PRId64 ".weight", tensor);
    own->first_value = (uint64_t)(tensor * job.elements + first);
    return (ckpt_piece){.struct_size = sizeof(ckpt_piece),
                        .flags = CKPT_PIECE_FLAT,
                        .name = own->name,
                        .dtype = CKPT_F32,
                        .ndim = 1,
                        .shape = &job.elements,
                        .first = first,
                        .count = job.elements * (rank + 1) / job.ranks - first,
                        .stream = stream,
                        .stream_arg = &own->first_value};
}

static void save(ckpt_run *run, uint32_t rank, struct shard *shards)
{
    ckpt_save *begun;
    require(ckpt_save_begin(&begun, run, 1, NULL));
    for (int64_t i = 0; i < job.tensors; i++) {
        ckpt_piece piece = describe(&shards[i], rank, i, make_values);
        require(ckpt_save_add(begun, &piece, 1));
    }
    require(ckpt_save_submit(NULL, begun));
    require(ckpt_run_wait(run, CKPT_FOREVER));
}

static void load(ckpt_run *run, uint32_t rank, struct shard *shards)
{
    ckpt_checkpoint *checkpoint;
    ckpt_load *begun;
    ckpt_op *op;
    require(ckpt_run_checkpoint(&checkpoint, run, NULL));
    require(ckpt_load_begin(&begun, checkpoint));
    for (int64_t i = 0; i < job.tensors; i++) {
        ckpt_piece piece = describe(&shards[i], rank, i, check_values);
        require(ckpt_load_add(begun, &piece, 1));
    }
    require(ckpt_load_submit(&op, begun));
    require(ckpt_op_wait(op, CKPT_FOREVER));
    ckpt_op_close(op);
    ckpt_checkpoint_close(checkpoint);
}

static void save_and_mirror(ckpt_run *run, uint32_t rank, struct shard *shards)
{
    ckpt_op *op;
    save(run, rank, shards);
    require(ckpt_run_await_mirror(&op, run));
    require(ckpt_run_agree(run, ckpt_op_wait(op, CKPT_FOREVER)));
    ckpt_op_close(op);
}

static void resume(ckpt_run *run, uint32_t rank, struct shard *shards)
{
    ckpt_piece *pieces = calloc((size_t)job.tensors, sizeof *pieces);
    if (!pieces)
        abort();
    for (int64_t i = 0; i < job.tensors; i++)
        pieces[i] = describe(&shards[i], rank, i, check_values);
    ckpt_resume_options options = {.struct_size = sizeof options,
                                   .mode = CKPT_RESUME_MUST,
                                   .pieces = pieces,
                                   .piece_count = (size_t)job.tensors};
    ckpt_checkpoint *checkpoint;
    require(ckpt_run_resume(&checkpoint, run, &options));
    ckpt_checkpoint_close(checkpoint);
    free(pieces);
}

static double now_together(void)
{
    struct timespec now;
    pthread_barrier_wait(&job.barrier);
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static ckpt_store *open_counted(const char *prefix, uint32_t rank)
{
    char address[32];
    snprintf(address, sizeof address, "counted://%s%" PRIu32, prefix, rank);
    ckpt_store_options limits = {.struct_size = sizeof limits,
                                 .staging_bytes = (uint64_t)job.staging_mib << 20};
    ckpt_store *store;
    require(ckpt_store_open(&store, address, &limits));
    return store;
}

static void *run_rank(void *arg)
{
    struct member *member = arg;
    ckpt_store *store = open_counted("", member->rank);
    ckpt_store *mirror = job.node_ranks ? open_counted("mirror/", member->rank) : NULL;
    ckpt_comm comm = {.struct_size = sizeof comm,
                      .rank = member->rank,
                      .world_size = job.ranks,
                      .all_gather = all_gather,
                      .arg = member,
                      .exchange = exchange,
                      .fan_in = fan_in,
                      .fan_out = fan_out};
    ckpt_run_options options = {.struct_size = sizeof options, .comm = &comm, .mirror = mirror};
    struct shard *shards = calloc((size_t)job.tensors, sizeof *shards);
    if (!shards)
        abort();
    ckpt_run *run;
    require(ckpt_run_open(&run, store, "job", &options));
    double started = now_together();
    if (!job.shift)
        (mirror ? save_and_mirror : save)(run, member->rank, shards);
    double saved = now_together();
    if (job.shift || !mirror)
        (mirror ? resume : load)(run, member->rank, shards);
    member->seconds[0] = saved - started;
    member->seconds[1] = now_together() - saved;
    require(ckpt_run_close(run));
    ckpt_store_close(mirror);
    ckpt_store_close(store);
    free(shards);
    free(member->mailbox);
    return NULL;
}

/* The most that any of the ranks from `first` to `end` did. */
static void print_counts(const char *whose, uint32_t first, uint32_t end)
{
    static const char *const names[COUNTERS] = {"requests",     "polls",   "mirror requests",
                                                "mirror polls", "written", "read",
                                                "received",     "sent"};
    for (size_t i = 0; i < COUNTERS; i++) {
        uint64_t most = 0;
        for (uint32_t rank = first; rank < end; rank++)
            most = job.members[rank].counts[i] > most ? job.members[rank].counts[i] : most;
        printf(", \"%s %s\": %" PRIu64, whose, names[i], most);
    }
}

/* Real ranks are processes, each with its own limit on files and its own table of waiting threads.
 * Linux 6.17 and later size that table by the cores, so that each wake here would search a list as
 * long as the world. */
static void make_room_for_ranks(void)
{
    enum {
        FUTEX_HASH = 78,
        SET_SLOTS = 1,
        SLOTS = 1 << 14
    };
    prctl(FUTEX_HASH, SET_SLOTS, SLOTS, 0, 0);
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
}

int main(int argc, char **argv)
{
    if (argc != 6 && argc != 8)
        return 2;
    job.folder = argv[1];
    job.ranks = (uint32_t)strtoul(argv[2], NULL, 10);
    job.tensors = strtoll(argv[3], NULL, 10);
    job.elements = strtoll(argv[4], NULL, 10);
    job.staging_mib = strtoll(argv[5], NULL, 10);
    if (argc == 8) {
        job.node_ranks = (uint32_t)strtoul(argv[6], NULL, 10);
        job.shift = (uint32_t)strtoul(argv[7], NULL, 10);
    }
    make_room_for_ranks();

    const ckpt_backend_ops counted = {.struct_size = sizeof counted,
                                      .open = counted_open,
                                      .close = counted_close,
                                      .put = counted_put,
                                      .get = counted_get,
                                      .stat = counted_stat,
                                      .list = counted_list,
                                      .remove = counted_remove,
                                      .sync = counted_sync};
    require(ckpt_backend_find(&job.files, &job.files_arg, "file"));
    require(ckpt_backend_register("counted", &counted, NULL));
    job.members = job.ranks > 0 ? calloc(job.ranks, sizeof *job.members) : NULL;
    if (!job.members || pthread_barrier_init(&job.barrier, NULL, job.ranks) != 0)
        abort();
    sem_init(&job.all_asked, 0, 0);
    for (uint32_t rank = 0; rank < job.ranks; rank++) {
        job.members[rank].rank = rank;
        sem_init(&job.members[rank].answered, 0, 0);
        pthread_cond_init(&job.members[rank].delivered, NULL);
        if (pthread_create(&job.members[rank].thread, NULL, run_rank, &job.members[rank]) != 0)
            abort();
    }
    for (uint32_t rank = 0; rank < job.ranks; rank++)
        pthread_join(job.members[rank].thread, NULL);
    printf("{\"save\": %f, \"load\": %f", job.members->seconds[0], job.members->seconds[1]);
    print_counts("leader", 0, 1);
    print_counts("follower", 1, job.ranks);
    puts("}");
    free(job.members);
    return 0;
}

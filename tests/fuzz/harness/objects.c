#include "tests/fuzz/harness/objects.h"

#include "tests/backends/memory.h"

static void *objects;
static struct storage *io;

/* Threads and large buffers would cost more than the parsing does. */
static int open_small(void **self, ckpt_backend_traits *traits, const char *address, void *arg,
                      const ckpt_call *call)
{
    traits->concurrency = 1;
    traits->read_bytes = 64 * KIB;
    return memory_ops.open(self, traits, address, arg, call);
}

void objects_register(void)
{
    ckpt_backend_ops ops = memory_ops;
    ops.open = open_small;
    objects = memory_new_store();
    require_ok(ckpt_backend_register("fuzz", &ops, objects));
    require_ok(storage_open(&io, OBJECTS_ADDRESS, 0));
}

struct storage *objects_storage(void)
{
    return io;
}

void objects_clear(void)
{
    memory_clear(objects);
}

void objects_put(const char *key, const struct buffer *object)
{
    require_ok(storage_put(io, key, &(ckpt_bytes){object->data, object->size}, 1, 0, NULL));
}

void objects_put_sealed(const char *key, enum object_kind kind, ckpt_bytes body)
{
    struct buffer object = {0};
    fuzz_seal(&object, kind, body);
    objects_put(key, &object);
    buffer_free(&object);
}

ckpt_store *objects_open_store(unsigned flags)
{
    ckpt_store_options options = {.struct_size = sizeof options, .flags = flags, .threads = 1};
    ckpt_store *store;
    require_ok(ckpt_store_open(&store, OBJECTS_ADDRESS, &options));
    return store;
}

int fuzz_finish(int status, ckpt_op **op)
{
    TRY(status);
    struct failure result = {0};
    failure_keep(&result, ckpt_op_wait(*op, CKPT_FOREVER));
    ckpt_op_close(*op);
    return failure_raise(&result);
}

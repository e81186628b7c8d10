/* Opening an S3 store, and reading from it. Opening makes no request, so a mirror that is out of
 * reach does not keep a job from starting. */
#include "backends/s3/s3.h"

#include "backends/key.h"
#include "backends/s3/internal.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define BUCKET_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_"

enum {
    CONCURRENCY = 12,
    READ_BYTES = 8 << 20
};

static int check_bucket(const char *bucket)
{
    size_t size = strlen(bucket);
    if (strpbrk(bucket, ":@"))
        return fail(CKPT_EINVAL, "an s3:// address holds no keys, host or port: write "
                                 "s3://BUCKET/PREFIX, and set AWS_ENDPOINT_URL for the server");
    if (size < 3 || size > 255 || bucket[strspn(bucket, BUCKET_LETTERS)])
        return fail(CKPT_EINVAL, "'%s' is not the name of a bucket: write s3://BUCKET/PREFIX",
                    bucket);
    if (size > 6 && strcmp(bucket + size - 6, "--x-s3") == 0)
        return fail(CKPT_EUNSUPPORTED,
                    "%s is a directory bucket, which does not list keys in order: use a general "
                    "purpose bucket",
                    bucket);
    return CKPT_OK;
}

/* As in the AWS tools, the prefix is taken literally: "%20" is three characters. */
static int parse_address(struct s3_store *store, const char *address)
{
    struct arena *arena = &store->settings.arena;
    char *rest = arena_strdup(arena, strstr(address, "://") + 3);
    if (!rest)
        return CKPT_ENOMEM;
    for (size_t size = strlen(rest); size > 0 && rest[size - 1] == '/';)
        rest[--size] = 0;
    store->address = arena_format(arena, "s3://%s", rest);
    store->bucket = strsep(&rest, "/");
    store->root = rest ? arena_format(arena, "%s/", rest) : "";
    if (!store->address || !store->root)
        return CKPT_ENOMEM;
    TRY(check_bucket(store->bucket));
    int rc = rest ? key_check(rest) : CKPT_OK;
    return rc == CKPT_OK ? rc : fail_within(rc, "%s", store->address);
}

static int set_up(struct s3_store *store, const char *address)
{
    struct aws_settings *settings = &store->settings;
    struct aws_endpoint endpoint;
    TRY(aws_settings_load(settings, NULL));
    TRY(parse_address(store, address));
    TRY(s3_options_read(&store->options, settings, store->bucket));
    TRY(aws_region_choose(&store->region, settings));
    TRY(aws_endpoint_of_bucket(&endpoint, &settings->arena, settings, store->bucket,
                               &store->region));
    return http_pool_open(&store->pool, aws_setting(settings, "AWS_CA_BUNDLE", "ca_bundle"));
}

static void s3_close(void *self)
{
    struct s3_store *store = self;
    http_pool_close(store->pool);
    aws_credentials_free(&store->credentials);
    aws_settings_free(&store->settings);
    pthread_mutex_destroy(&store->lock);
    mem_free(store);
}

static int s3_open(void **self, ckpt_backend_traits *traits, const char *address, void *arg,
                   const ckpt_call *call)
{
    (void)arg, (void)call;
    struct s3_store *store = mem_alloc(1, sizeof *store);
    if (!store)
        return CKPT_ENOMEM;
    store->owner = getpid();
    pthread_mutex_init(&store->lock, NULL);
    int rc = set_up(store, address);
    aws_credentials_init(&store->credentials, &store->settings, store->pool);
    if (rc != CKPT_OK) {
        s3_close(store);
        return rc;
    }
    traits->caps = CKPT_CAP_WRITE;
    traits->concurrency = CONCURRENCY;
    traits->read_bytes = READ_BYTES;
    traits->retry_ms = S3_RETRY_MS;
    traits->address = store->address;
    *self = store;
    return CKPT_OK;
}

/* Nothing else would tell a job, before its first save, that a store which was copied here cannot
 * be written. */
static void s3_advise(void *self, char *text, size_t size, const ckpt_call *call)
{
    if (s3_check_conditions(self, call) == CKPT_EUNSUPPORTED)
        snprintf(text, size, "%s", ckpt_error_message());
    else
        s3_advise_on_versions(self, text, size, call);
}

const ckpt_backend_ops s3_ops = {
    .struct_size = sizeof(ckpt_backend_ops),
    .open = s3_open,
    .close = s3_close,
    .put = s3_put,
    .get = s3_get,
    .stat = s3_stat,
    .list = s3_list,
    .remove = s3_remove,
    .clear_debris = s3_clear_debris,
    .upload_begin = s3_upload_begin,
    .upload_part = s3_upload_part,
    .upload_finish = s3_upload_finish,
    .upload_end = s3_upload_end,
    .version = s3_version,
    .old_version_bytes = s3_old_version_bytes,
    .advise = s3_advise,
};

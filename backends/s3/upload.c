/* Multipart uploads. Each is marked with a token of its own, by which it knows its object again
 * when the reply to finishing it was lost. */
#include "backends/part_size.h"
#include "backends/s3/internal.h"
#include "base/pool.h"
#include "base/text.h"

#include <stdio.h>
#include <string.h>

#define TOKEN_HEADER "x-amz-meta-chunkpoint-upload"

enum {
    TOKEN_BYTES = 16,
    PARTS_IN_FLIGHT = 4,
    ABORT_MS = 10000
};

struct upload {
    char *key, *id;
    char token[2 * TOKEN_BYTES + 1];
    bool finished;
    char *etags[STORAGE_UPLOAD_MOST_PARTS];
};

static void upload_free(struct upload *upload)
{
    for (size_t i = 0; i < COUNT_OF(upload->etags); i++)
        mem_free(upload->etags[i]);
    mem_free(upload->key);
    mem_free(upload->id);
    mem_free(upload);
}

static int keep_text(char **out, const char *text, const char *name, const struct upload *upload)
{
    if (!text || !*text || text_has_control(text))
        return fail(CKPT_EIO, "the server gave no %s for %s", name, upload->key);
    mem_free(*out);
    *out = mem_strdup(text);
    return *out ? CKPT_OK : CKPT_ENOMEM;
}

static int create(struct s3_store *store, struct upload *upload, const ckpt_call *call)
{
    uint8_t noise[TOKEN_BYTES];
    TRY(random_fill(noise, sizeof noise));
    struct s3_exchange exchange = {
        .verb = "start writing",
        .key = upload->key,
        .query = {{"uploads", ""}},
        .headers = {{TOKEN_HEADER, text_from_bytes(upload->token, noise, sizeof noise)}},
        .creates_object = true,
        .http.method = "POST",
        .expects = "InitiateMultipartUploadResult"};
    int rc = s3_send(store, &exchange, call);
    if (rc == CKPT_OK)
        rc = keep_text(&upload->id, xml_text(exchange.xml, "UploadId"), "upload ID", upload);
    s3_exchange_free(&exchange);
    return rc;
}

int s3_upload_begin(void *self, void **out, const char *key, const ckpt_call *call)
{
    struct upload *upload = mem_alloc(1, sizeof *upload);
    if (!upload)
        return CKPT_ENOMEM;
    upload->key = mem_strdup(key);
    int rc = upload->key ? create(self, upload, call) : CKPT_ENOMEM;
    if (rc == CKPT_OK)
        *out = upload;
    else
        upload_free(upload);
    return rc;
}

int s3_upload_part(void *self, void *handle, uint32_t number, const ckpt_bytes *parts, size_t count,
                   const ckpt_call *call)
{
    struct upload *upload = handle;
    char ordinal[16];
    if (number >= COUNT_OF(upload->etags))
        return fail(CKPT_ELIMIT, "%s has more than %zu parts", upload->key,
                    COUNT_OF(upload->etags));
    snprintf(ordinal, sizeof ordinal, "%u", number + 1);
    struct s3_exchange exchange = {.verb = "write part of",
                                   .key = upload->key,
                                   .query = {{"partNumber", ordinal}, {"uploadId", upload->id}},
                                   .http = {.method = "PUT", .parts = parts, .part_count = count}};
    int rc = s3_send(self, &exchange, call);
    if (rc == CKPT_OK)
        rc = keep_text(&upload->etags[number], http_header(&exchange.response, "ETag"), "ETag",
                       upload);
    s3_exchange_free(&exchange);
    return rc;
}

static int list_parts(struct buffer *out, const struct upload *upload, uint32_t count)
{
    buffer_printf(out, "<CompleteMultipartUpload>");
    for (uint32_t i = 0; i < count; i++) {
        if (i >= COUNT_OF(upload->etags) || !upload->etags[i])
            return fail(CKPT_EINVAL, "part %u of %s was never written", i, upload->key);
        buffer_printf(out, "<Part><PartNumber>%u</PartNumber>", i + 1);
        xml_put(out, "ETag", upload->etags[i]);
        buffer_printf(out, "</Part>");
    }
    buffer_printf(out, "</CompleteMultipartUpload>");
    return buffer_status(out);
}

/* Gives the status of a look at the upload's key. */
static int look(bool *ours, struct s3_store *store, const struct upload *upload,
                const ckpt_call *call)
{
    struct s3_exchange exchange;
    int rc = s3_peek(store, &exchange, upload->key, call);
    const char *token = http_header(&exchange.response, TOKEN_HEADER);
    *ours = rc == CKPT_OK && token && strcmp(token, upload->token) == 0;
    s3_exchange_free(&exchange);
    return rc;
}

/* The upload is gone or its key is taken, which an earlier attempt of ours may have done. */
static int recognize(struct s3_store *store, const struct upload *upload, int status,
                     const ckpt_call *call)
{
    struct failure refusal = {0};
    failure_keep(&refusal, status);
    bool ours;
    int rc = look(&ours, store, upload, call);
    return ours || rc == CKPT_ETEMPORARY ? rc : failure_raise(&refusal);
}

static int complete(struct s3_store *store, const struct upload *upload, const struct buffer *list,
                    bool if_absent, const ckpt_call *call)
{
    struct s3_exchange exchange = {
        .verb = "finish writing",
        .key = upload->key,
        .query = {{"uploadId", upload->id}},
        .headers = {{"content-type", "application/xml"}, {"if-none-match", if_absent ? "*" : NULL}},
        .http = {.method = "POST", .parts = &(ckpt_bytes){list->data, list->size}, .part_count = 1},
        .expects = "CompleteMultipartUploadResult"};
    int rc = s3_send(store, &exchange, call);
    /* After a conflict, S3 will not finish this upload, whatever became of the other request. */
    if (exchange.response.status == 409 || strcmp(exchange.code, "ConditionalRequestConflict") == 0)
        rc = rc == CKPT_EACCESS
                 ? rc
                 : fail(CKPT_ECONFLICT, "%s; another writer was changing it: try again",
                        ckpt_error_message());
    if (rc == CKPT_EEXISTS || rc == CKPT_ECONFLICT || strcmp(exchange.code, "NoSuchUpload") == 0)
        rc = recognize(store, upload, rc, call);
    else if (strcmp(exchange.code, "AccessDenied") == 0) /* MinIO has by now forgotten the parts */
        rc = fail(rc, "%s; or the prefix was being emptied at that moment: try again",
                  ckpt_error_message());
    else if (if_absent)
        rc = s3_mark_in_doubt(&exchange, rc);
    s3_exchange_free(&exchange);
    return rc;
}

/* Ceph keeps a condition on a PUT, and so passes the probe, but ignores one here. */
static int check_key_is_free(struct s3_store *store, struct upload *upload, const ckpt_call *call)
{
    TRY(s3_check_conditions(store, call));
    int rc = look(&upload->finished, store, upload, call);
    if (rc == CKPT_OK && !upload->finished)
        return fail(CKPT_EEXISTS, "%s/%s already exists", store->address, upload->key);
    return rc == CKPT_ENOTFOUND || rc == CKPT_EACCESS ? CKPT_OK : rc;
}

int s3_upload_finish(void *self, void *handle, uint32_t count, unsigned flags,
                     const ckpt_call *call)
{
    struct upload *upload = handle;
    if ((flags & CKPT_PUT_IF_ABSENT) && !(flags & CKPT_PUT_BEST_EFFORT))
        TRY(check_key_is_free(self, upload, call));
    if (upload->finished)
        return CKPT_OK;
    struct buffer list = {0};
    int rc = list_parts(&list, upload, count);
    if (rc == CKPT_OK)
        rc = complete(self, upload, &list, flags & CKPT_PUT_IF_ABSENT, call);
    buffer_free(&list);
    upload->finished = rc == CKPT_OK;
    return rc;
}

int s3_upload_abort(struct s3_store *store, const char *key, const char *id, const ckpt_call *call)
{
    struct s3_exchange exchange = {.verb = "abort the upload of",
                                   .key = key,
                                   .query = {{"uploadId", id}},
                                   .http.method = "DELETE"};
    int rc = s3_send(store, &exchange, call);
    rc = strcmp(exchange.code, "NoSuchUpload") == 0 ? CKPT_OK : rc;
    s3_exchange_free(&exchange);
    return rc;
}

void s3_upload_end(void *self, void *handle, const ckpt_call *call)
{
    struct upload *upload = handle;
    if (!upload->finished)
        s3_upload_abort(self, upload->key, upload->id, call);
    upload_free(upload);
}

/* A large put. Each step is retried by itself, so that one failure does not send it all again. */
struct large_put {
    struct s3_store *store;
    void *upload;
    const ckpt_bytes *parts;
    size_t count;
    uint64_t part_size;
    const ckpt_call *call;
};

struct upload_step {
    const struct large_put *put;
    uint32_t number;
    VEC(ckpt_bytes) slices;
};

static int attempt_part(void *arg, const ckpt_call *call)
{
    const struct upload_step *step = arg;
    return s3_upload_part(step->put->store, step->put->upload, step->number, step->slices.items,
                          step->slices.count, call);
}

static int attempt_finish(void *arg, const ckpt_call *call)
{
    const struct upload_step *step = arg;
    return s3_upload_finish(step->put->store, step->put->upload, step->number, 0, call);
}

static int put_part(void *arg, unsigned worker, size_t index)
{
    (void)worker;
    const struct large_put *put = arg;
    struct upload_step step = {.put = put, .number = (uint32_t)index};
    uint64_t start = index * put->part_size, end = start + put->part_size, at = 0;
    int rc = CKPT_OK;
    for (size_t i = 0; i < put->count && rc == CKPT_OK; at += put->parts[i++].size) {
        uint64_t from = max_u64(at, start), to = min_u64(at + put->parts[i].size, end);
        if (from < to)
            rc = VEC_PUSH(&step.slices,
                          (ckpt_bytes){(const char *)put->parts[i].data + (from - at), to - from});
    }
    if (rc == CKPT_OK)
        rc = s3_retry(attempt_part, &step, S3_RETRY_MS, put->call);
    VEC_FREE(&step.slices);
    return rc;
}

int s3_put_in_parts(struct s3_store *store, const char *key, const ckpt_bytes *parts, size_t count,
                    uint64_t size, const ckpt_call *call)
{
    struct large_put put = {store, NULL, parts, count, storage_upload_part_size(size), call};
    struct upload_step last = {.put = &put, .number = (uint32_t)((size - 1) / put.part_size + 1)};
    TRY(s3_upload_begin(store, &put.upload, key, call));
    int rc = parallel_for(last.number, PARTS_IN_FLIGHT, put_part, &put);
    if (rc == CKPT_OK)
        rc = s3_retry(attempt_finish, &last, S3_RETRY_MS, call);
    struct failure outcome = {0};
    failure_keep(&outcome, rc == CKPT_ECONFLICT ? CKPT_ETEMPORARY : rc); /* to start it again */
    s3_upload_end(store, put.upload,
                  &(ckpt_call){.started_ms = clock_steady_ms(), .timeout_ms = ABORT_MS});
    return failure_raise(&outcome);
}

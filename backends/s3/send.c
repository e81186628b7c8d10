/* Sending one request to S3, and again where its reply says what to change. */
#include "backends/s3/internal.h"

#include <string.h>

enum {
    FIRST_CONTACT_MS = 1000, /* a server that has never answered is more likely a wrong address */
    FOLDER_RETRIES = 5,      /* which hold up a true denial by 0.3 s at most */
    FOLDER_FIRST_DELAY_MS = 10
};

/* Until the server has answered once, a failure to reach it or its credentials ends promptly. */
static int limit_first_contact(const struct s3_store *store, int status, const char *fix,
                               const ckpt_call *call)
{
    if (status != CKPT_ETEMPORARY || store->has_answered ||
        (call && clock_steady_ms() - call->started_ms < FIRST_CONTACT_MS))
        return status;
    return fail(CKPT_EIO, "%s; %s", ckpt_error_message(), fix);
}

/* A checksum is what Object Lock requires of a PUT. A large body gets one only once the server has
 * asked, since an MD5 is slower than the network. */
static void add_checksum(const struct s3_store *store, struct s3_exchange *exchange)
{
    const struct http_request *http = &exchange->http;
    uint64_t size = 0;
    for (size_t i = 0; i < http->part_count; i++)
        size += http->parts[i].size;
    if (!exchange->checksum.header && strcmp(http->method, "PUT") == 0 &&
        (size <= S3_SMALL_BODY || store->wants_checksums))
        checksum_portable(&exchange->checksum, http->parts, http->part_count);
}

static bool may_lack_checksum(const struct s3_exchange *exchange)
{
    return strcmp(exchange->http.method, "PUT") == 0 && !exchange->checksum.header &&
           (strcmp(exchange->code, "InvalidRequest") == 0 ||
            strcmp(exchange->code, "MissingContentMD5") == 0);
}

/* Some servers number every PUT, so only a read or a delete tells. */
static void note_versions(struct s3_store *store, const struct s3_exchange *exchange)
{
    if (http_header(&exchange->response, "x-amz-delete-marker") ||
        (strcmp(exchange->http.method, "GET") == 0 &&
         http_header(&exchange->response, "x-amz-version-id")))
        store->shows_versions = true;
}

static int transmit(struct s3_store *store, struct s3_exchange *exchange,
                    const struct aws_region *region, const struct aws_keys *keys,
                    const ckpt_call *call)
{
    struct aws_endpoint endpoint;
    TRY(aws_endpoint_of_bucket(&endpoint, &exchange->arena, &store->settings, store->bucket,
                               region));
    add_checksum(store, exchange);
    const struct s3_options *options = &store->options;
    bool creates = exchange->creates_object;
    const struct aws_pair headers[AWS_MOST_PAIRS] = {
        exchange->headers[0],
        exchange->headers[1],
        {exchange->checksum.header, exchange->checksum.base64},
        {"x-amz-request-payer", options->payer},
        {"x-amz-server-side-encryption", creates ? options->encryption : NULL},
        {"x-amz-server-side-encryption-aws-kms-key-id", creates ? options->kms_key : NULL},
        {"x-amz-storage-class", creates ? options->storage_class : NULL}};
    struct aws_request request = {.service = "s3",
                                  .endpoint = &endpoint,
                                  .region = region,
                                  .query = exchange->query,
                                  .headers = headers,
                                  .has_checksum = exchange->is_unsigned};
    if (exchange->key &&
        !(request.path = arena_format(&exchange->arena, "%s%s", store->root, exchange->key)))
        return CKPT_ENOMEM;
    TRY(aws_sign(&exchange->http, &exchange->arena, &request, keys));
    int rc = http_send(store->pool, &exchange->http, &exchange->response, call);
    if (rc == CKPT_EACCESS)
        return fail(rc, "%s; name its authority's certificate in AWS_CA_BUNDLE",
                    ckpt_error_message());
    if (exchange->response.status > 200 || (rc != CKPT_OK && exchange->response.status != 0))
        store->has_answered = true;
    if (rc != CKPT_OK)
        return limit_first_contact(store, rc,
                                   "check the endpoint (AWS_ENDPOINT_URL) and the network", call);
    note_versions(store, exchange);
    TRY(xml_parse(&exchange->xml, &exchange->arena, &exchange->response.body));
    const char *code = xml_is(exchange->xml, "Error") ? xml_text(exchange->xml, "Code") : NULL;
    exchange->code = code ? code : "";
    return CKPT_OK;
}

/* A 200 for a range is the whole object only if it has an ETag. An error page that passed for the
 * object's bytes would be recorded as damage. */
static bool went_well(const struct s3_exchange *exchange)
{
    if (exchange->http.range_size && exchange->response.status == 200)
        return http_header(&exchange->response, "ETag") != NULL;
    return exchange->response.status / 100 == 2 && !xml_is(exchange->xml, "Error") &&
           (!exchange->expects || xml_is(exchange->xml, exchange->expects));
}

static bool says_wrong_region(const struct s3_exchange *exchange)
{
    return exchange->response.status / 100 == 3 ||
           strcmp(exchange->code, "AuthorizationHeaderMalformed") == 0 ||
           strcmp(exchange->code, "IllegalLocationConstraintException") == 0;
}

/* A reply to HEAD on the bucket names its region, even if it is a refusal. */
static bool ask_region(struct aws_region *out, struct s3_store *store,
                       const struct aws_region *region, const struct aws_keys *keys,
                       const ckpt_call *call)
{
    struct s3_exchange head = {.http.method = "HEAD"};
    bool found = transmit(store, &head, region, keys, call) == CKPT_OK &&
                 aws_region_parse(out, http_header(&head.response, "x-amz-bucket-region"));
    s3_exchange_free(&head);
    return found;
}

/* Only the region's name is taken from a redirect, so a signed request goes to no other host. */
static bool follow_region(struct s3_store *store, const struct s3_exchange *exchange,
                          struct aws_region *region, const struct aws_keys *keys,
                          const ckpt_call *call)
{
    if (!says_wrong_region(exchange) && exchange->response.status != 400)
        return false;
    const char *name = http_header(&exchange->response, "x-amz-bucket-region");
    name = name ? name : xml_text(exchange->xml, "Region");
    struct aws_region right;
    bool found = name
                     ? aws_region_parse(&right, name)
                     : says_wrong_region(exchange) && ask_region(&right, store, region, keys, call);
    if (!found || strcmp(right.name, region->name) == 0)
        return false;
    pthread_mutex_lock(&store->lock);
    store->region = *region = right;
    pthread_mutex_unlock(&store->lock);
    return true;
}

/* Sets `*changed` if the server refused the keys and there are now others. */
static int change_keys(bool *changed, struct s3_store *store, const struct s3_exchange *exchange,
                       struct aws_keys *keys, const ckpt_call *call)
{
    if (!s3_new_keys_may_help(exchange->code) && (*keys->id || exchange->response.status != 403))
        return CKPT_OK;
    struct aws_keys refused = *keys;
    aws_credentials_reject(&store->credentials, &refused);
    TRY(aws_credentials_get(keys, &store->credentials, call));
    *changed = !aws_keys_equal(keys, &refused);
    return CKPT_OK;
}

/* MinIO keeps a prefix as a folder, and removes the folder with its last object. An object that is
 * being made there at that moment is refused, in words that cannot be told from a true denial. */
static bool may_have_lost_its_folder(const struct s3_exchange *exchange)
{
    return exchange->puts_object && (strcmp(exchange->code, "AccessDenied") == 0 ||
                                     strcmp(exchange->code, "NoSuchKey") == 0);
}

static int transmit_past_removals(struct s3_store *store, struct s3_exchange *exchange,
                                  const struct aws_region *region, const struct aws_keys *keys,
                                  const ckpt_call *call)
{
    int64_t delay_ms = FOLDER_FIRST_DELAY_MS;
    for (unsigned retries = 0;; retries++) {
        TRY(transmit(store, exchange, region, keys, call));
        if (!may_have_lost_its_folder(exchange) || retries == FOLDER_RETRIES ||
            ckpt_call_remaining_ms(call) <= delay_ms)
            return CKPT_OK;
        TRY(backoff_sleep(&delay_ms, INT32_MAX, call ? call->cancel : NULL));
    }
}

static int send_with_recovery(struct s3_store *store, struct s3_exchange *exchange,
                              const ckpt_call *call)
{
    struct aws_keys keys;
    TRY(fork_check(store->owner));
    TRY(limit_first_contact(store, aws_credentials_get(&keys, &store->credentials, call),
                            "check the source of the credentials", call));
    pthread_mutex_lock(&store->lock);
    struct aws_region region = store->region;
    pthread_mutex_unlock(&store->lock);

    for (bool moved = false, changed = false;;) {
        TRY(transmit_past_removals(store, exchange, &region, &keys, call));
        if (went_well(exchange)) {
            store->has_answered = true;
            return CKPT_OK;
        }
        if (!moved && (moved = follow_region(store, exchange, &region, &keys, call)))
            continue;
        if (may_lack_checksum(exchange)) {
            store->wants_checksums = true;
            continue;
        }
        if (changed)
            break;
        TRY(change_keys(&changed, store, exchange, &keys, call));
        if (!changed)
            break;
    }
    if (exchange->response.status / 100 == 2 && !*exchange->code) {
        int rc = fail(CKPT_ETEMPORARY, "the reply is not a whole %s",
                      exchange->expects ? exchange->expects : "object");
        return limit_first_contact(store, rc, "check that the endpoint is an S3 server", call);
    }
    int rc = s3_explain(store, exchange->response.status, exchange->xml, &keys);
    if (rc == CKPT_ETEMPORARY)
        TRY(http_wait_as_asked(&exchange->response, call));
    return rc;
}

int s3_send(struct s3_store *store, struct s3_exchange *exchange, const ckpt_call *call)
{
    exchange->code = "";
    int rc = send_with_recovery(store, exchange, call);
    if (rc == CKPT_OK)
        return rc;
    return fail_within(rc, "cannot %s %s%s%s", exchange->verb, store->address,
                       exchange->key ? "/" : "", exchange->key ? exchange->key : "");
}

void s3_exchange_free(struct s3_exchange *exchange)
{
    http_response_free(&exchange->response);
    arena_free(&exchange->arena);
}

int s3_do(struct s3_store *store, struct s3_exchange *exchange, const ckpt_call *call)
{
    int rc = s3_send(store, exchange, call);
    s3_exchange_free(exchange);
    return rc;
}

int s3_retry(call_attempt attempt, void *arg, int64_t retry_ms, const ckpt_call *call)
{
    TRY(ckpt_call_check(call));
    return call_with_retries(attempt, arg, (int64_t)max_u64(ckpt_call_remaining_ms(call), 1),
                             retry_ms, call ? call->cancel : NULL);
}

int s3_mark_in_doubt(const struct s3_exchange *exchange, int status)
{
    bool cut_short =
        status == CKPT_ETEMPORARY || status == CKPT_ETIMEDOUT || status == CKPT_ECANCELED;
    bool refused = exchange->response.status / 100 == 4 || aws_is_throttling(exchange->code);
    return cut_short && exchange->response.connected && !refused ? CKPT_EUNKNOWN : status;
}

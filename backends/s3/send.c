/* Sending one request to S3, and saying what its failure means and what would fix it. */
#include "backends/call.h"
#include "backends/s3/internal.h"

#include <string.h>

enum {
    FIRST_CONTACT_MS = 1000, /* a server that has never answered is more likely a wrong address */
    FOLDER_RETRIES = 5,      /* which hold up a true denial by 0.3 s at most */
    FOLDER_FIRST_DELAY_MS = 10
};

#define CHECK_KEYS "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the AWS profile"
#define RENEW_TOKEN "renew the credentials and their session token"
#define CHECK_REGION "set AWS_REGION to the bucket's region"

static const struct known_error {
    const char *code;
    int status;
    bool new_keys_may_help;
    const char *fix;
} known_errors[] = {
    {"NoSuchKey", CKPT_ENOTFOUND, false, NULL},
    {"PreconditionFailed", CKPT_EEXISTS, false, NULL},
    /* Not CKPT_ENOTFOUND, which would pass for a store that is merely empty. */
    {"NoSuchBucket", CKPT_EIO, false, "create the bucket, or check its name and the endpoint"},
    {"InvalidBucketName", CKPT_EINVAL, false, "check the bucket's name"},
    {"InvalidAccessKeyId", CKPT_EACCESS, true, CHECK_KEYS},
    {"SignatureDoesNotMatch", CKPT_EACCESS, true, CHECK_KEYS},
    {"ExpiredToken", CKPT_EACCESS, true, RENEW_TOKEN},
    {"TokenRefreshRequired", CKPT_EACCESS, true, RENEW_TOKEN},
    {"InvalidToken", CKPT_EACCESS, true, RENEW_TOKEN},
    {"InvalidTokenId", CKPT_EACCESS, true, RENEW_TOKEN},
    {"AccessDenied", CKPT_EACCESS, false,
     "reading needs s3:ListBucket and s3:GetObject, and writing s3:PutObject and s3:DeleteObject"},
    {"RequestTimeTooSkewed", CKPT_EACCESS, false, "set this machine's clock"},
    {"PermanentRedirect", CKPT_EIO, false, CHECK_REGION},
    {"AuthorizationHeaderMalformed", CKPT_EACCESS, false, CHECK_REGION},
    {"InvalidObjectState", CKPT_EIO, false, "restore the object from its archive"},
    {"KeyTooLongError", CKPT_ELIMIT, false, NULL},
    {"EntityTooLarge", CKPT_ELIMIT, false, NULL},
    {"NotImplemented", CKPT_EUNSUPPORTED, false, NULL},
    {"QuotaExceeded", CKPT_ENOSPACE, false, NULL},
    {"XMinioStorageFull", CKPT_ENOSPACE, false, NULL},
    {"XMinioAdminBucketQuotaExceeded", CKPT_ENOSPACE, false, NULL},
    {"ConditionalRequestConflict", CKPT_ETEMPORARY, false, NULL},
    {"OperationAborted", CKPT_ETEMPORARY, false, NULL},
    {"RequestTimeout", CKPT_ETEMPORARY, false, NULL},
    {"InternalError", CKPT_ETEMPORARY, false, NULL},
    {"ServiceUnavailable", CKPT_ETEMPORARY, false, NULL},
    {"SlowDownRead", CKPT_ETEMPORARY, false, NULL},
    {"SlowDownWrite", CKPT_ETEMPORARY, false, NULL},
    {"SlowDown", CKPT_ETEMPORARY, false, NULL},
    /* The body was damaged on its way. */
    {"XAmzContentSHA256Mismatch", CKPT_ETEMPORARY, false, NULL},
    {"XAmzContentChecksumMismatch", CKPT_ETEMPORARY, false, NULL},
    {"BadDigest", CKPT_ETEMPORARY, false, NULL},
    {"IncompleteBody", CKPT_ETEMPORARY, false, NULL},
};

static const struct known_error *find_error(const char *code)
{
    for (size_t i = 0; i < COUNT_OF(known_errors); i++)
        if (strcmp(known_errors[i].code, code) == 0)
            return &known_errors[i];
    return NULL;
}

/* A bare 404 is not a missing object: any web server at a mistaken endpoint would say that. */
static int status_of_http(int status)
{
    if (http_status_is_temporary(status))
        return CKPT_ETEMPORARY;
    if (status == 401 || status == 403)
        return CKPT_EACCESS;
    if (status == 412)
        return CKPT_EEXISTS;
    if (status == 501)
        return CKPT_EUNSUPPORTED;
    return status == 507 ? CKPT_ENOSPACE : CKPT_EIO;
}

int s3_explain(const struct s3_store *store, int http_status, const struct xml_node *error,
               const struct aws_keys *keys)
{
    static const struct aws_keys unknown = {.id = "?"};
    keys = keys ? keys : &unknown;
    const char *code = aws_without_secrets(xml_text(error, "Code"), keys);
    const char *words = aws_without_secrets(xml_text(error, "Message"), keys);
    const struct known_error *known = find_error(code);
    int status = known ? known->status : status_of_http(http_status);
    const char *fix = known ? known->fix : NULL;
    if (status == CKPT_EACCESS && !*keys->id)
        fix = aws_is_true(aws_env(&store->settings, "AWS_NO_SIGN_REQUEST"))
                  ? "the request was anonymous: unset AWS_NO_SIGN_REQUEST"
                  : "no AWS credentials were found: set AWS_ACCESS_KEY_ID and "
                    "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE";
    else if (!*code && status == CKPT_EIO)
        fix = "check that the endpoint is an S3 server, and whether it wants http or https";
    int size = (int)strnlen(words, 300);
    size -= size > 0 && words[size - 1] == '.';
    return fail(status, "the server answered %d%s%.60s%s%.*s%s%s%s", http_status, *code ? " " : "",
                code, size ? " (" : "", size, words, size ? ")" : "", fix ? "; " : "",
                fix ? fix : "");
}

/* Until the server has answered once, a failure to reach it or its credentials ends promptly. */
static int limit_first_contact(const struct s3_store *store, int status, const char *fix,
                               const ckpt_call *call)
{
    if (status != CKPT_ETEMPORARY || store->has_answered ||
        (call && clock_steady_ms() - call->started_ms < FIRST_CONTACT_MS))
        return status;
    return fail(CKPT_EIO, "%s; %s", ckpt_error_message(), fix);
}

static int transmit(struct s3_store *store, struct s3_exchange *exchange,
                    const struct aws_region *region, const struct aws_keys *keys,
                    const ckpt_call *call)
{
    struct aws_endpoint endpoint;
    TRY(aws_endpoint_of_bucket(&endpoint, &exchange->arena, &store->settings, store->bucket,
                               region));
    struct aws_request request = {.service = "s3",
                                  .endpoint = &endpoint,
                                  .region = region,
                                  .query = exchange->query,
                                  .headers = exchange->headers,
                                  .has_checksum = exchange->has_checksum};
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

/* Only the region's name is taken from a redirect, so a signed request goes to no other host. */
static bool follow_region(struct s3_store *store, const struct s3_exchange *exchange,
                          struct aws_region *region)
{
    const char *name = http_header(&exchange->response, "x-amz-bucket-region");
    struct aws_region right;
    if ((exchange->response.status / 100 != 3 && exchange->response.status != 400) ||
        !aws_region_parse(&right, name ? name : xml_text(exchange->xml, "Region")) ||
        strcmp(right.name, region->name) == 0)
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
    const struct known_error *known = find_error(exchange->code);
    if (!(known && known->new_keys_may_help) && (*keys->id || exchange->response.status != 403))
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
        if (!moved && (moved = follow_region(store, exchange, &region)))
            continue;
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

int s3_mark_in_doubt(const struct s3_exchange *exchange, int status)
{
    bool cut_short =
        status == CKPT_ETEMPORARY || status == CKPT_ETIMEDOUT || status == CKPT_ECANCELED;
    bool refused = exchange->response.status / 100 == 4 || strcmp(exchange->code, "SlowDown") == 0;
    return cut_short && exchange->response.connected && !refused ? CKPT_EUNKNOWN : status;
}

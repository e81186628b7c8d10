/* What an error from S3 means, and what would fix it. */
#include "backends/s3/internal.h"

#include <string.h>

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
     "reading needs s3:ListBucket and s3:GetObject, and writing s3:PutObject and s3:DeleteObject; "
     "some buckets also need AWS_SERVER_SIDE_ENCRYPTION or AWS_REQUEST_PAYER"},
    {"InvalidStorageClass", CKPT_EINVAL, false, "check AWS_STORAGE_CLASS (or storage_class)"},
    {"RequestTimeTooSkewed", CKPT_EACCESS, false, "set this machine's clock"},
    {"PermanentRedirect", CKPT_EIO, false, CHECK_REGION},
    {"AuthorizationHeaderMalformed", CKPT_EACCESS, false, CHECK_REGION},
    {"IllegalLocationConstraintException", CKPT_EIO, false, CHECK_REGION},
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
    {"RequestTimeoutException", CKPT_ETEMPORARY, false, NULL},
    {"InternalError", CKPT_ETEMPORARY, false, NULL},
    {"ServiceUnavailable", CKPT_ETEMPORARY, false, NULL},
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

bool s3_new_keys_may_help(const char *code)
{
    const struct known_error *known = find_error(code);
    return known && known->new_keys_may_help;
}

/* Servers refuse to change a locked object under many codes, some of which say nothing more. */
static bool tells_of_lock(const char *code, const char *words)
{
    return strstr(code, "ObjectLocked") || strstr(code, "RetentionPolicyNotMet") ||
           strstr(code, "ObjectUnderActiveHold") || strstr(words, "WORM protected") ||
           strcasestr(words, "protected by object lock");
}

static const struct known_error *classify(const char *code, const char *words)
{
    static const struct known_error throttled = {.status = CKPT_ETEMPORARY};
    static const struct known_error locked = {
        .status = CKPT_EACCESS,
        .fix = "the bucket's lock keeps this object: run `chunkpoint gc` once its retention ends"};
    if (aws_is_throttling(code))
        return &throttled;
    return tells_of_lock(code, words) ? &locked : find_error(code);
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
    const struct known_error *known = classify(code, words);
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

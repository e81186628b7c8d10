/* Criterion runs each test in a process of its own, so each may change its environment. */
#include "tests/support/minio.h"

#include "base/system.h"
#include "base/text.h"
#include "tests/support/scratch.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

void minio_forget_aws(void)
{
    for (size_t i = 0; environ[i];) {
        if (text_starts_with(environ[i], "AWS_"))
            unsetenv(scratch_format("%.*s", (int)strcspn(environ[i], "="), environ[i]));
        else
            i++;
    }
    setenv("AWS_EC2_METADATA_DISABLED", "true", 1);
    setenv("AWS_CONFIG_FILE", "/dev/null", 1);
    setenv("AWS_SHARED_CREDENTIALS_FILE", "/dev/null", 1);
    setenv("no_proxy", "*", 1);
}

static const char *published(const char *name)
{
    const char *value = getenv(scratch_format("CHUNKPOINT_TEST_S3_%s", name));
    return value ? value : "";
}

const char *minio_address(void)
{
    if (!*published("ENDPOINT"))
        cr_skip_test("there is no MinIO: use tests/run or tools/with-minio");
    minio_forget_aws();
    setenv("AWS_ENDPOINT_URL", published("ENDPOINT"), 1);
    setenv("AWS_ACCESS_KEY_ID", published("ACCESS_KEY"), 1);
    setenv("AWS_SECRET_ACCESS_KEY", published("SECRET_KEY"), 1);
    uint64_t name;
    expect_ok(random_fill(&name, sizeof name));
    return scratch_format("s3://%s/%016" PRIx64 "/a store", published("BUCKET"), name);
}

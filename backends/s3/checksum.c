/* CRC-32C, by SSE 4.2 where there is that, and MD5. */
#include "backends/s3/checksum.h"

#include <arpa/inet.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <string.h>

static uint32_t extend_slowly(uint32_t crc, ckpt_bytes part)
{
    for (size_t i = 0; i < part.size; i++) {
        crc ^= ((const uint8_t *)part.data)[i];
        for (int bit = 0; bit < 8; bit++)
            crc = (crc >> 1) ^ (crc & 1 ? 0x82f63b78 : 0);
    }
    return crc;
}

#ifdef __x86_64__
#include <nmmintrin.h>

__attribute__((target("sse4.2"))) static uint32_t extend_fast(uint32_t start, ckpt_bytes part)
{
    const uint8_t *bytes = part.data;
    uint64_t crc = start, word;
    size_t done = 0;
    for (; part.size - done >= sizeof word; done += sizeof word) {
        memcpy(&word, bytes + done, sizeof word);
        crc = _mm_crc32_u64(crc, word);
    }
    return extend_slowly((uint32_t)crc, (ckpt_bytes){bytes + done, part.size - done});
}

bool checksum_crc_is_fast(void)
{
    return __builtin_cpu_supports("sse4.2");
}
#else
#define extend_fast extend_slowly

bool checksum_crc_is_fast(void)
{
    return false;
}
#endif

void checksum_crc(struct s3_checksum *out, const ckpt_bytes *parts, size_t count)
{
    uint32_t (*extend)(uint32_t, ckpt_bytes) = extend_slowly;
    if (checksum_crc_is_fast())
        extend = extend_fast;
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < count; i++)
        crc = parts[i].size ? extend(crc, parts[i]) : crc;
    crc = htonl(~crc);
    out->header = CHECKSUM_CRC_HEADER;
    EVP_EncodeBlock((uint8_t *)out->base64, (const uint8_t *)&crc, sizeof crc);
}

void checksum_portable(struct s3_checksum *out, const ckpt_bytes *parts, size_t count)
{
    uint8_t md5[16];
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    bool ok = context && EVP_DigestInit_ex(context, EVP_md5(), NULL);
    for (size_t i = 0; ok && i < count; i++)
        ok = EVP_DigestUpdate(context, parts[i].data, parts[i].size);
    ok = ok && EVP_DigestFinal_ex(context, md5, NULL);
    EVP_MD_CTX_free(context);
    if (ok) {
        out->header = "content-md5";
        EVP_EncodeBlock((uint8_t *)out->base64, md5, sizeof md5);
    } else {
        ERR_clear_error();
        checksum_crc(out, parts, count);
    }
}

/* What a model's config.json says of its weights. No I/O.
 *
 * Configs hold numbers such as Infinity that a JSON parser refuses, so this works on the text,
 * which must have a terminator. It reads as far as the text makes sense. */
#ifndef ENGINE_FORMATS_MODEL_CONFIG_H
#define ENGINE_FORMATS_MODEL_CONFIG_H

#include "base/buffer.h"

#include <chunkpoint/chunkpoint.h>

#define MODEL_CONFIG_NAME "config.json"

enum {
    MODEL_CONFIG_MAX_BYTES = 64000000
};

/* Zero is what a missing config says. */
struct model_config {
    ckpt_dtype dtype;
    bool is_quantized;
    bool is_tied, is_untied; /* as tie_word_embeddings says, if it is there */
    bool has_lm_head, is_encoder_decoder;
    const char *weights;           /* the file that from_pretrained is to open, or NULL */
    VEC(const char *) model_types; /* its own, and those of its parts */
};

/* Its texts are put in `arena`. Free the vector after a failure too. */
int model_config_read(struct model_config *config, struct arena *arena, const char *text);

/* Appends the text with the dtype that transformers would give the model and its parts. */
int model_config_set_dtype(struct buffer *out, const char *text, size_t size, ckpt_dtype dtype);

/* Appends the text with tie_word_embeddings false. */
int model_config_untie(struct buffer *out, const char *text);

#endif

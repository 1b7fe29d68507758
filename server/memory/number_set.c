#include "server/memory/number_set.h"

#include "common/bytes.h"

static uint32_t get_word_base(uint32_t number) {
    return number - number % SET_WORD_BITS;
}

static uint32_t get_bit_mask(uint32_t number) {
    return UINT32_C(1) << number % SET_WORD_BITS;
}

uint32_t number_set_seek(const struct number_set *set, uint32_t number) {
    uint32_t low = 0, high = set->length;
    while (low < high) {
        uint32_t middle = low + (high - low) / 2;
        if (set->words[middle].base < get_word_base(number))
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static struct set_word *find_word(const struct number_set *set, uint32_t number) {
    uint32_t index = number_set_seek(set, number);
    return index < set->length && set->words[index].base == get_word_base(number) ? &set->words[index] : NULL;
}

bool number_set_contains(const struct number_set *set, uint32_t number) {
    const struct set_word *word = find_word(set, number);
    return word != NULL && word->bits & get_bit_mask(number);
}

uint32_t number_set_find_next(const struct number_set *set, uint32_t from) {
    for (uint32_t index = number_set_seek(set, from); index < set->length; index++) {
        struct set_word word = set->words[index];
        if (word.base < from)
            word.bits &= ~(get_bit_mask(from) - 1);
        if (word.bits != 0)
            return word.base + (uint32_t)__builtin_ctz(word.bits);
    }
    return UINT32_MAX;
}

void number_set_clear(struct number_set *set) {
    budget_free(set->words, set->capacity * sizeof *set->words);
    *set = (struct number_set){0};
}

/* Moves the non-empty words to a new array with 25% spare capacity. Returns false if allocation fails. */
static bool compact_words(struct number_set *set, enum alloc_priority priority) {
    uint32_t used_word_count = set->length - set->empty_word_count;
    struct number_set compacted = {.capacity = used_word_count + used_word_count / 4 + 1};
    compacted.words = budget_alloc(compacted.capacity * sizeof *compacted.words, priority);
    if (compacted.words == NULL)
        return false;
    for (uint32_t i = 0; i < set->length; i++)
        if (set->words[i].bits != 0)
            compacted.words[compacted.length++] = set->words[i];
    number_set_clear(set);
    *set = compacted;
    return true;
}

bool number_set_add(struct number_set *set, uint32_t number, enum alloc_priority priority) {
    struct set_word *word = find_word(set, number);
    if (word != NULL) {
        set->empty_word_count -= word->bits == 0;
        word->bits |= get_bit_mask(number);
        return true;
    }
    if (set->length == set->capacity && !compact_words(set, priority))
        return false;
    uint32_t index = number_set_seek(set, number);
    memmove(set->words + index + 1, set->words + index, (set->length++ - index) * sizeof *set->words);
    set->words[index] = (struct set_word){get_word_base(number), get_bit_mask(number)};
    return true;
}

void number_set_remove(struct number_set *set, uint32_t number) {
    struct set_word *word = find_word(set, number);
    if (word == NULL || !(word->bits & get_bit_mask(number)) || (word->bits &= ~get_bit_mask(number)) != 0)
        return;
    if (++set->empty_word_count == set->length)
        number_set_clear(set);
    else if (set->empty_word_count > set->length / 2)
        compact_words(set, ALLOC_ESSENTIAL); /* on failure the set keeps its size */
}

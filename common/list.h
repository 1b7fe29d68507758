/* An intrusive circular doubly linked list. The head is a sentinel of the same type as the nodes. An empty head and an
 * unlinked node point to themselves. */
#ifndef THRONG_COMMON_LIST_H
#define THRONG_COMMON_LIST_H

#include <stdbool.h>

#include "common/bytes.h"

struct list {
    struct list *next, *previous;
};

/* Iterates `node` over the list at `head`. The loop body must not remove `node`. */
#define LIST_FOR_EACH(node, head) for (struct list * (node) = (head)->next; (node) != (head); (node) = (node)->next)

/* Initializes `node` as an empty list head or an unlinked node. */
static inline void list_init(struct list *node) {
    node->next = node->previous = node;
}

/* Whether `node` is the head of an empty list, or a node that is in no list. */
static inline bool list_is_empty(const struct list *node) {
    return node->next == node;
}

/* Unlinks `node` from its list. Does nothing if `node` is already unlinked. */
static inline void list_remove(struct list *node) {
    node->previous->next = node->next;
    node->next->previous = node->previous;
    list_init(node);
}

/* Unlinks and returns the first node of the list at `head`, which must not be empty. */
static inline struct list *list_pop_front(struct list *head) {
    struct list *node = head->next;
    head->next = node->next;
    node->next->previous = head;
    list_init(node);
    return node;
}

/* Appends `node` to the list at `head`. Does nothing if `node` is already in any list. */
static inline void list_append(struct list *head, struct list *node) {
    if (!list_is_empty(node))
        return;
    *node = (struct list){head, head->previous};
    head->previous->next = node;
    head->previous = node;
}

#endif

/* Speaking to the worker from inside `criu dump`, over CRIU's log, which is a socket.
 *
 * The log also carries names that the job chose. They cannot bring a descriptor along. */
#pragma once

#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

struct rights {
    _Alignas(struct cmsghdr) char bytes[CMSG_SPACE(sizeof(int))];
};

static inline int tell(const char *kind, const char *detail, int fd) {
    char line[128];
    struct rights rights = {0};
    struct iovec text = {line, snprintf(line, sizeof line, "%s%.96s\n", kind, detail)};
    struct msghdr message = {
        .msg_iov = &text, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights};
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    header->cmsg_len = CMSG_LEN(sizeof fd);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(header), &fd, sizeof fd);
    return sendmsg(STDERR_FILENO, &message, MSG_NOSIGNAL) < 0 ? -1 : 0;
}

/* The answer is a descriptor, or -1. */
static inline int ask(const char *question) {
    int ends[2], answer = -1;
    struct rights rights;
    struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1},
                             .msg_iovlen = 1,
                             .msg_control = &rights,
                             .msg_controllen = sizeof rights};
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return -1;
    tell("reprise-asks ", question, ends[1]);
    close(ends[1]);
    if (recvmsg(ends[0], &message, MSG_CMSG_CLOEXEC) > 0 && message.msg_controllen)
        memcpy(&answer, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof answer);
    close(ends[0]);
    return answer;
}

/* Relayed paths, and the transit rings under them. Private to this folder.
 *
 * A relayed path is a transport like any other, whose puts and control messages travel as frames,
 * each with its whole route. A frame that has made k hops goes on in the rings of level k, so a
 * ring only ever waits for one of a higher level, and the last hop waits for nothing: relaying
 * cannot deadlock. */
#pragma once

#include "link/protocol/mesh.h"

/* relay.c */
/* Makes and breaks the contact's relayed paths to suit the map. */
void link_relay_tend(struct link_contact *contact);
/* Delivers or passes on the frames that have come from a neighbour. */
void link_relay_serve(struct link_contact *neighbour);

/* transit.c */
/* Opens the rings that have been asked for, as memory allows. */
void link_transit_tend(struct link_contact *contact);
/* A frame to be written, in two parts. */
struct link_frame {
    struct reader head, body;
    bool is_ctrl_msg, is_hushed;
};
/* False if there is no room yet. Each source of frames keeps a `ticket`, from 0, by which they take
 * turns at a full ring; it must ask in every turn. */
bool link_transit_write(struct link_contact *contact, uint32_t level,
                        const struct link_frame *frame, uint64_t *ticket);
/* Hands over the frames that have come, in order, until one is refused. */
typedef bool link_frame_server(struct link_contact *from, uint32_t level,
                               const struct reader *frame);
void link_transit_read(struct link_contact *contact, uint32_t level, link_frame_server *serve);
/* For a contact whose paths are closed. */
void link_transit_free(struct link_contact *contact);

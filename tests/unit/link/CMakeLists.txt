braid_test(link_conn_spec conn_spec.c)
braid_test(link_stripe stripe.c)
braid_test(link_transit transit.c)
braid_test(link_lock lock.c)

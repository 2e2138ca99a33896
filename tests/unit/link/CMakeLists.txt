braid_test(link_choice choice.c)
braid_test(link_stripe stripe.c)
braid_test(link_transit transit.c)

// Listing devices, and one memory for several. They run with one device and with two.

#include "link.h"

enum { MOST_PORTS = 4 };

static size_t list(const char *pci_address, ringbell_port_info ports[MOST_PORTS])
{
    size_t count;
    ports[0].size = sizeof *ports;
    OK(ringbell_device_list(pci_address, ports, MOST_PORTS, &count));
    CHECK(count >= 1 && count <= MOST_PORTS);
    return count;
}

CASE(nics_are_listed_into_structs_of_the_callers_size)
{
    size_t count, again;
    OK(ringbell_device_list(NULL, NULL, 0, &count));
    struct newer {
        ringbell_port_info known;
        uint64_t added;
    } *ports = memset(storage(count * sizeof *ports), 0xff, count * sizeof *ports);
    ports[0].known.size = sizeof *ports;
    OK(ringbell_device_list(NULL, &ports[0].known, count, &again));
    EQUAL(again, count);
    for (size_t nth = 0; nth < count; nth++) {
        ringbell_port_info *port = &ports[nth].known;
        CHECK(!strncmp(port->device, "mlx5_", 5) && (size_t)atoi(port->device + 5) == nth);
        CHECK(port->size == sizeof *ports && ports[nth].added == 0);
        CHECK(port->port == 1 && port->state == RINGBELL_PORT_STATE_ACTIVE);
        CHECK(port->rate_mbps == 200000 && port->numa_node == 0);
        EQUAL(port->distance, RINGBELL_DISTANCE_UNKNOWN);
        EQUAL(port->link_layer,
              is_ethernet() ? RINGBELL_LINK_LAYER_ETHERNET : RINGBELL_LINK_LAYER_INFINIBAND);
    }

    ringbell_port_info two[2] = {{.size = sizeof *two}};
    OK(ringbell_device_list(NULL, two, 1, &again));
    CHECK(again == count && !strcmp(two[0].pci_address, "0000:51:00.0") && two[1].size == 0);
    for (size_t size = sizeof *two - 8; size <= sizeof *two + 1; size += 9) {
        two[0].size = size;
        GIVES(BAD_SIZE, ringbell_device_list(NULL, two, 1, &again));
    }
}

// The sim's NICs are of one model and under one host bridge, so each has its own turn as the GPU.
CASE(of_all_nics_the_nearest_is_opened)
{
    ringbell_port_info ports[MOST_PORTS];
    size_t count = list(NULL, ports);
    ringbell_port_info last = ports[count - 1];
    // It edits the sim's sysfs, and fails without one.
    const char *link = "mkdir -p \"${SYSFS_PATH:?}/bus/pci/devices\" && cd \"$SYSFS_PATH\" && "
                       "ln -sfn \"$PWD\"/devices/pci0000:00/0000:5?:00.0 -t bus/pci/devices";
    EQUAL(system(link), 0);
    EQUAL(list(last.pci_address, ports), count);
    EQUAL(ports[0].distance, RINGBELL_DISTANCE_HOST_BRIDGE);
    CHECK(!strcmp(ports[0].device, last.device));

    ringbell_device *nearest;
    ringbell_device_info info = {.size = sizeof info};
    OK(ringbell_device_open_nearest(last.pci_address, NULL, &nearest));
    OK(ringbell_device_query(nearest, &info));
    CHECK(!strcmp(info.name, last.device));
    ringbell_device_close(nearest);

    GIVES(BAD_ARGUMENT, ringbell_device_open_nearest("0000:3b:00.0", NULL, &nearest));
    BECAUSE("no PCI function has the address \"0000:3b:00.0\"");
    ringbell_device_options options = {.size = sizeof options, .name = last.device};
    GIVES(MISMATCH, ringbell_device_open_nearest(last.pci_address, &options, &nearest));
    options = SIZED(ringbell_device_options, .port = 2);
    GIVES(OUT_OF_RANGE, ringbell_device_open_nearest(last.pci_address, &options, &nearest));
}

CASE(memory_that_nics_share_outlives_its_first_region)
{
    ringbell_port_info ports[MOST_PORTS];
    const char *name = ports[list(NULL, ports) - 1].device;
    ringbell_device *other;
    ringbell_region *first, *shared;
    OK(ringbell_device_open(&SIZED(ringbell_device_options, .name = name), &other));
    OK(ringbell_region_allocate(other, 64, 0, &first));
    char *memory = strcpy(ringbell_region_data(first), "kept ");
    OK(ringbell_region_share_with(first, device(), RINGBELL_ACCESS_LOCAL_WRITE, &shared));
    CHECK(ringbell_region_data(shared) == memory);
    OK(ringbell_region_deregister(first));

    struct end near, far;
    ringbell_slice buffer;
    open_link(&near, &far, (ringbell_qp_options){0});
    OK(ringbell_region_slice(shared, 5, 6, &buffer));
    OK(ringbell_receive(far.rq, &buffer, 1, 1));
    OK(ringbell_send_inline(near.sq, "alive", 6, 2, 0));
    succeeds(far.cq, 1, RINGBELL_OP_RECEIVE);
    CHECK(!strcmp(memory, "kept alive"));
    close_end(&near);
    close_end(&far);

    ringbell_region *own, *refused = NULL;
    OK(ringbell_region_register(other, memory, 64, 0, &own));
    GIVES(MISMATCH, ringbell_region_share_with(own, device(), 0, &refused));
    BECAUSE("each device");
    GIVES(BAD_ARGUMENT, ringbell_region_share_with(shared, other, 1 << 9, &refused));
    CHECK(!refused);
    ringbell_region_release(own);
    ringbell_region_release(shared);
    ringbell_device_close(other);
}

CASE(null_pointers_to_calls_for_many_nics)
{
    size_t count;
    ringbell_device *opened;
    ringbell_region *region, *shared;
    GIVES(NULL_POINTER, ringbell_device_list(NULL, NULL, 1, &count));
    GIVES(NULL_POINTER, ringbell_device_list(NULL, NULL, 0, NULL));
    GIVES(NULL_POINTER, ringbell_device_open_nearest(NULL, NULL, &opened));
    GIVES(NULL_POINTER, ringbell_device_open_nearest("0000:51:00.0", NULL, NULL));
    OK(ringbell_region_allocate(device(), 1, 0, &region));
    GIVES(NULL_POINTER, ringbell_region_share_with(NULL, device(), 0, &shared));
    GIVES(NULL_POINTER, ringbell_region_share_with(region, NULL, 0, &shared));
    GIVES(NULL_POINTER, ringbell_region_share_with(region, device(), 0, NULL));
    ringbell_region_release(region);
}

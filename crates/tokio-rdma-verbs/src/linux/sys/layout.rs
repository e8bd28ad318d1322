//! Holds the checked-in bindings against those that rdma-sys makes from this host's headers.

use std::mem::offset_of;

use super::bindings as ours;

/// Compares a struct's size and alignment and its fields' offsets. `a = b` pairs differing names.
macro_rules! same {
    ($name:ident: $($field:ident)* $(; $($($our:ident).+ = $($their:ident).+),+)?) => {
        let name = stringify!($name);
        assert_eq!(size_of::<ours::$name>(), size_of::<rdma_sys::$name>(), "size of {name}");
        assert_eq!(align_of::<ours::$name>(), align_of::<rdma_sys::$name>(), "alignment of {name}");
        $(same!(@offset $name, $field, $field);)*
        $($(same!(@offset $name, $($our).+, $($their).+);)+)?
    };
    (@offset $name:ident, $($our:ident).+, $($their:ident).+) => {
        assert_eq!(
            offset_of!(ours::$name, $($our).+),
            offset_of!(rdma_sys::$name, $($their).+),
            stringify!($name, $($our).+),
        )
    };
}

#[test]
fn work_requests_and_completions() {
    same!(ibv_sge: addr length lkey);
    same!(ibv_send_wr: wr_id next sg_list num_sge opcode send_flags;
        __bindgen_anon_1.imm_data = imm_data_invalidated_rkey_union.imm_data,
        wr.rdma.remote_addr = wr.rdma.remote_addr,
        wr.rdma.rkey = wr.rdma.rkey,
        wr.atomic.remote_addr = wr.atomic.remote_addr,
        wr.atomic.compare_add = wr.atomic.compare_add,
        wr.atomic.swap = wr.atomic.swap,
        wr.atomic.rkey = wr.atomic.rkey);
    same!(ibv_recv_wr: wr_id next sg_list num_sge);
    same!(ibv_wc: wr_id status opcode vendor_err byte_len wc_flags;
        __bindgen_anon_1.imm_data = imm_data_invalidated_rkey_union.imm_data);
}

#[test]
fn verbs_objects() {
    same!(ibv_device: transport_type name dev_path ibdev_path);
    same!(ibv_context_ops: poll_cq req_notify_cq post_send post_recv);
    same!(ibv_context: device ops cmd_fd async_fd num_comp_vectors abi_compat);
    same!(ibv_mr: lkey rkey);
    same!(ibv_comp_channel: fd);
    same!(ibv_qp_cap: max_send_wr max_recv_wr max_send_sge max_recv_sge max_inline_data);
    same!(ibv_qp_init_attr_ex: send_cq recv_cq cap qp_type sq_sig_all comp_mask pd send_ops_flags);
    // This one grows at its end.
    same!(@offset ibv_qp_ex, wr_id, wr_id);
    same!(@offset ibv_qp_ex, wr_abort, wr_abort);
    same!(ibv_gid_entry: gid port_num);
    same!(ibv_qp_attr: min_rnr_timer);
    same!(ibv_async_event: event_type;
        element.cq = element.cq, element.qp = element.qp, element.port_num = element.port_num);
    same!(ibv_device_attr: vendor_id max_qp_wr max_sge max_sge_rd max_cqe max_qp_rd_atom
        max_qp_init_rd_atom atomic_cap phys_port_cnt);
    same!(ibv_port_attr: state active_mtu gid_tbl_len max_msg_sz link_layer);
}

/// These two grow with rdma-core, the first at its start and the second at its end.
#[test]
fn the_extended_query() {
    macro_rules! from_end {
        ($name:ty, $field:ident) => {
            size_of::<$name>() - offset_of!($name, $field)
        };
    }
    macro_rules! same_from_end {
        ($($field:ident)*) => {$(
            assert_eq!(
                from_end!(ours::verbs_context, $field),
                from_end!(rdma_sys::verbs_context, $field),
                stringify!($field),
            );
        )*};
    }
    same_from_end!(query_device_ex sz context);
    same!(@offset ibv_device_attr_ex, orig_attr.atomic_cap, orig_attr.atomic_cap);
}

#[test]
fn connection_manager_objects() {
    same!(rdma_event_channel: fd);
    same!(rdma_conn_param: private_data private_data_len responder_resources initiator_depth
        flow_control retry_count rnr_retry_count srq qp_num);
    same!(rdma_cm_event: id listen_id event status; param.conn = param.conn);
    same!(rdma_cm_id: verbs qp port_num;
        route.addr.__bindgen_anon_1 = route.addr.src_addr_union,
        route.addr.__bindgen_anon_2 = route.addr.dst_addr_union);
}

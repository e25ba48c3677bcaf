//! Adopting objects that were made through the `rdma-sys` crate.

use super::sys;

/// A pointer from the `rdma-sys` crate to a verbs object.
pub trait FromRdmaSys {
    /// ringbell's name for the same C type.
    type Object;

    /// The same pointer, as the `adopt` calls take it.
    fn for_ringbell(self) -> *mut Self::Object;
}

macro_rules! same_objects {
    ($($name:ident),*) => {$(
        const _: () = assert!(size_of::<rdma_sys::$name>() == size_of::<sys::$name>());

        impl FromRdmaSys for *mut rdma_sys::$name {
            type Object = sys::$name;

            fn for_ringbell(self) -> *mut sys::$name {
                self.cast()
            }
        }
    )*};
}

same_objects!(ibv_pd, ibv_cq, ibv_srq, ibv_qp);

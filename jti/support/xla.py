"""A compiler option that the applications' own programs need as much as the engine's."""

# Before JAX 0.12, YNNPACK miscompiles some sums of over 16,384 rows (JAX issue 39103). Its lone
# matrix products are sound, and over twice as fast as Eigen's.
ONLY_YNNPACK_PRODUCTS = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
}

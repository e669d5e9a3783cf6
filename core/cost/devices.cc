#include "core/cost/devices.h"

namespace shardplan {
namespace {

// Data sheets count a device's memory in these, and call them GB.
constexpr int64_t kGiB = int64_t{1} << 30;

// The fits are to the published timings that docs/reference/cost-model.md
// names. `./dev bench timings` shows their errors. `./dev bench runs` does so
// for the runs, of which none has Blackwell's attention under PyTorch.
constexpr Architecture kAmpere = {.flops_8_bit = 1,  // It has no float8.
                                  .flops_64_bit = 19.5 / 312,
                                  .peer_links = 1,
                                  .matmul = {5.2e-6, 0.84, 0.67},
                                  .attention = {44e-6, 0.54, 0.25},
                                  .collectives = {11e-6, 0.85e-6, 0.71, 0.73},
                                  .runs = {0.98, 0.56}};
constexpr Architecture kHopper = {.flops_8_bit = 2,
                                  .flops_64_bit = 67.0 / 989,
                                  .peer_links = 1,
                                  .matmul = {3e-6, 0.80, 0.90},
                                  .attention = {28e-6, 0.53, 0.25},
                                  .collectives = {5.8e-6, 0.8e-6, 0.81, 1},
                                  .runs = {0.80, 0.345}};
constexpr Architecture kBlackwell = {.flops_8_bit = 2,
                                     .flops_64_bit = 37.0 / 2250,
                                     .peer_links = 1,
                                     .matmul = {2.3e-6, 0.70, 0.80},
                                     .attention = {20e-6, 0.60, 0.45},
                                     .collectives = {9e-6, 1.2e-6, 0.72, 0.79},
                                     .runs = {0.66, 0.345}};
// An estimate, with no timings behind it. It is known to reach about half of
// its data sheet's flops, and the rest follows the devices above.
constexpr Architecture kCdna3 = {.flops_8_bit = 2,
                                 .flops_64_bit = 163.4 / 1307,
                                 .peer_links = 7,
                                 .matmul = {5e-6, 0.50, 0.75},
                                 .attention = {30e-6, 0.30, 0.25},
                                 .collectives = {11e-6, 1e-6, 0.73, 0.73},
                                 .runs = {0.9, 0.6}};

// Name, devices in a node, memory and its rate, flops, node link, network card.
constexpr Device kPresets[] = {
    // NVIDIA's data sheets of the A100 (SXM) and the DGX A100.
    {"a100-40gb", 8, 40 * kGiB, 1.555e12, 312e12, 300e9, 25e9, &kAmpere},
    {"a100-80gb", 8, 80 * kGiB, 2.039e12, 312e12, 300e9, 25e9, &kAmpere},
    // Those of the H100 (SXM) and the DGX H100.
    {"h100", 8, 80 * kGiB, 3.35e12, 989e12, 450e9, 50e9, &kHopper},
    // Those of the H200 (SXM) and the DGX H200.
    {"h200", 8, 141 * kGiB, 4.8e12, 989e12, 450e9, 50e9, &kHopper},
    // Those of the HGX B200 and the DGX B200.
    {"b200", 8, 180 * kGiB, 8e12, 2250e12, 900e9, 50e9, &kBlackwell},
    // That of the GB200 NVL72, whose whole rack shares the fast links.
    {"gb200", 72, 186 * kGiB, 8e12, 2500e12, 900e9, 50e9, &kBlackwell},
    // AMD's data sheets of the Instinct MI300X and its platform.
    {"mi300x", 8, 192 * kGiB, 5.3e12, 1307e12, 448e9, 50e9, &kCdna3},
};

}  // namespace

absl::Span<const Device> DevicePresets() { return kPresets; }

}  // namespace shardplan

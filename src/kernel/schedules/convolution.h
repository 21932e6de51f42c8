// What the schedules of convolution share.
#pragma once

#include "kernel/schedules/product.h"

namespace ferrule::kernel {

/// The input's element for a pixel [N, spatial...], one tap per spatial axis, and a channel.
Product::Run window(Value node, std::vector<Expr> pixel, const std::vector<Expr>& tap,
                    const Expr& channel);

}  // namespace ferrule::kernel

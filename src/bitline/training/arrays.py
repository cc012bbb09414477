"""The errors of analog arrays, at the price of no second product.

A cell's own error lasts, so it is drawn for each weight and goes through the layer's one product.
Read noise and the ADC's rounding are fresh in each read, so they are drawn for each output, with
the variance that its weights and inputs give it. Where replicas of the weights serve different
points, only the mean of their errors is shared, and the rest counts as fresh.

Inputs count steps of their highest byte, and weights are in steps, as [groups, outputs, depth].
"""

from functools import cache
from math import prod, sqrt
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bitline._base.types import Array, Shape
from bitline.compiler.graph.contract import Contract
from bitline.hardware.chip import cells
from bitline.training.formulas import as_tensor, rounded
from bitline.training.kernels import Moments, window_sums
from bitline.training.levels import levels_of, trend
from bitline.training.placement import Placement

_PROBES = 64  # as many as a program has
_GAIN_SPREAD = 0.03  # as the trim takes it
_MOMENTUM = 0.05  # with which the mean input follows the batches
_PLACES = 1 << 16  # at which a draw may start in its table
_FITTING_WEIGHTS, _MOST_DRAWS = 1 << 16, 64  # that are drawn, to find the size of a layer's errors
_RULING_DRIFT = 0.05  # the share of a weight that is lost, where no trim makes up for it
_TINY = 1e-12


@cache
def _table_of_normals(size: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # since a later pass may need gradients
        return torch.randn(size + _PLACES, generator=torch.Generator().manual_seed(0)).to(device)


def normals(shape: Shape, device: torch.device) -> Tensor:
    """Return normal noise from a random place in a table. Drawing it would outlast the product."""
    count, first = prod(shape), int(torch.randint(_PLACES, ()))
    return _table_of_normals(1 << count.bit_length(), device)[first : first + count].view(shape)


class Programmed(NamedTuple):
    """This is one chip's draw of a layer's cells."""

    errors: Tensor
    variances: Tensor  # of each weight's fresh error, for an input of 1
    offsets: Tensor  # a standard normal draw for each output


class ArrayErrors(torch.nn.Module):
    """These are one layer's errors. They follow its weights and inputs as those are trained."""

    def __init__(
        self, op: Contract, placement: Placement, steps: Tensor, vectors: Array, inside: Array
    ) -> None:
        """`vectors` are some inputs [vectors, groups, taps..., channels].

        `inside` says for each tap how often it meets the input, and not its padding.
        """
        super().__init__()
        self.op, self.placement, self.top = op, placement, cells.largest_weight(placement.matrix)
        x = as_tensor(vectors)
        self.register_buffer("inside", as_tensor(inside).reshape(1, -1, 1))
        channels = x.mean(0).reshape(x.shape[1], -1, x.shape[-1])
        self.register_buffer("mean", (channels.sum(1) / self.inside.sum()).flatten())
        x = self.driven(x).flatten(2).permute(1, 2, 0)
        probes = x[..., :_PROBES]
        self.register_buffer("probes", probes - probes.mean(2, keepdim=True))
        self._fit(steps.detach().round().flatten(2), x)

    def _fit(self, steps: Tensor, x: Tensor) -> None:
        """Make the tables, and size them so that these weights err as those in the program do."""
        where, measured = self.placement, self.placement.measured
        levels = levels_of(where.matrix, where.age_s, where.is_trimmed)
        lasting, read = (
            (table + table[levels.values == 0] * where.empty_rows) / where.copies
            for table in (levels.lasting, levels.read)
        )
        unshared = lasting * (1 - 1 / where.replicas)
        self.register_buffer("bias", as_tensor(levels.bias))
        self.register_buffer("spread", as_tensor(np.sqrt(lasting / where.replicas)))
        self.register_buffer("fresh", as_tensor(read + unshared))
        self.register_buffer("growth", as_tensor(trend(levels.values, lasting + read)))
        self.drift = (
            0.0 if where.is_trimmed else float(np.polyfit(levels.values, levels.bias, 1)[0])
        )
        # The trim takes a lasting error's effect off the mean input, and leaves a read's.
        has_trim = where.is_trimmed and unshared.any()
        self.trimmed_share = float(unshared.sum() / (read + unshared).sum()) if has_trim else 0.0
        driven = x - where.dac_zero
        power = driven.square().mean(2, keepdim=True)
        power -= self.trimmed_share * driven.mean(2, keepdim=True).square()

        def variances() -> tuple[float, float]:
            programmed = self.program(steps, steps)
            errors = programmed.errors @ (x - x.mean(2, keepdim=True))
            return float(errors.square().mean()), float((programmed.variances @ power).mean())

        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            draws = min(-(-_FITTING_WEIGHTS // steps.numel()), _MOST_DRAWS)
            shared, fresh = np.mean([variances() for _ in range(draws)], axis=0)
        offset = measured.offset if where.is_trimmed else 0
        total = measured.varying + offset * (1 - 1 / where.replicas)
        converters = min(measured.converters, total)
        size = (total - converters) / max(shared + fresh, _TINY)
        if abs(self.drift) > _RULING_DRIFT:  # which the tables know, and which hides all else
            size = 1.0
        self.bias *= sqrt(size)
        self.spread *= sqrt(size)
        self.fresh *= size
        # An ADC's step follows the currents, so its rounding grows with the weights. Its noise
        # does not.
        rounding = 0 if where.matrix.adc.noise else converters
        currents = max(float((steps.square() @ power).mean()), _TINY)
        self.rounding, self.floor = rounding / currents, converters - rounding + where.lower_bytes
        fresh = max(fresh * size + converters + where.lower_bytes, _TINY)
        self.steady_share = (converters + where.lower_bytes) / fresh
        self.offset_ratio = sqrt(offset / where.replicas / fresh)

    def driven(self, x: Tensor) -> Tensor:
        """Return the inputs as a DAC of fewer than 8 bits rounds and clips them."""
        where = self.placement
        if where.dac_gain is None:
            return x
        codes = rounded((x - where.dac_zero) * where.dac_gain).clamp(*where.dac_range)
        return codes / where.dac_gain + where.dac_zero

    def program(self, steps: Tensor, whole: Tensor, is_mirrored: bool = False) -> Programmed:
        """Draw the errors of weights that round to `whole`, with gradients that lead to `steps`."""

        def draws(shape: Shape) -> Tensor:
            return -normals(shape, whole.device) if is_mirrored else normals(shape, whole.device)

        with torch.no_grad():
            gains = (self.top / whole.abs().amax(2, keepdim=True).clamp(min=1)).floor().clamp(min=1)
            places = (
                (whole * gains).add_(self.top + 1.5).clamp_(0, 2 * self.top + 1).int().flatten()
            )
            bias, spread, fresh, growth = (
                table.index_select(0, places).view(whole.shape)
                for table in (self.bias, self.spread, self.fresh, self.growth)
            )
            random = spread.mul_(draws(whole.shape))
            errors = bias.add_(random).div_(gains)
            if self.placement.is_trimmed:
                errors.addcmul_(whole, self._gain_error(whole, errors), value=-1)
            fresh.div_(gains.square())
        # This is 0, and tells training how the errors would change with each weight.
        moved = steps - steps.detach()
        change = moved * growth
        errors = errors + moved * self.drift if self.drift else errors
        return Programmed(
            torch.addcmul(errors, change, random, value=0.5),
            torch.addcmul(fresh, change, fresh * gains),
            draws((*whole.shape[:2], 1)),
        )

    def _gain_error(self, weights: Tensor, errors: Tensor) -> Tensor:
        """Return the share by which the trim finds each column too strong, on its probes."""
        wanted, wrong = weights @ self.probes, errors @ self.probes
        doubt = wrong.square().mean(2, keepdim=True) / _GAIN_SPREAD**2 + _TINY
        return (wanted * wrong).sum(2, keepdim=True) / (
            wanted.square().sum(2, keepdim=True) + doubt
        )

    def _by_weight(self, by_channel: Tensor) -> Tensor:
        """Return a mean of each channel as a mean of what each weight meets, [groups, depth, 1]."""
        groups = len(self.probes)
        return (by_channel.view(groups, 1, -1) * self.inside).view(groups, -1, 1)

    def read(
        self, x: Tensor, weights: Tensor, programmed: Programmed
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return each output's offset and deviation, and the factor of that at each point."""
        zero = self.placement.dac_zero
        mean, power, at_points = Moments.apply(x - zero if zero else x)
        if self.training:
            with torch.no_grad():
                self.mean.lerp_(mean + zero, _MOMENTUM)
        if self.trimmed_share:
            power = torch.addcmul(power, mean, mean, value=-self.trimmed_share)
        variances = torch.addcmul(programmed.variances, weights, weights, value=self.rounding)
        deviation = (variances @ self._by_weight(power) + (self.floor + _TINY)).sqrt()
        offset = programmed.offsets * self.offset_ratio * deviation
        if self.placement.is_trimmed:
            offset = offset - programmed.errors @ self._by_weight(self.mean)
        else:
            offset = offset - programmed.errors.sum(2, keepdim=True) * zero
        at_points = window_sums(at_points, self.op.windows)
        at_points = at_points * ((1 - self.steady_share) / (at_points.mean() + _TINY))
        return offset.flatten(), deviation.flatten(), at_points.add_(self.steady_share).sqrt_()

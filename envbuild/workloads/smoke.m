function smoke(device, choice)
%SMOKE Run envbuild's workloads in single precision, and compare them with double on the CPU.
%   SMOKE uses the GPU if there is one. SMOKE(DEVICE) takes 'cpu' or 'gpu'.
%   SMOKE(DEVICE, CHOICE) takes 'quick', 'slow' or 'full'. Any failure ends in an error.
%
%   If Deep Learning Toolbox has dlarray, the layers use it, and so use cuDNN on a GPU. Otherwise
%   they use convn, which GNU Octave also has. The dimensions of an array are height, width,
%   channel and image.
if nargin < 1
    device = 'cpu';
    if ~isempty(which('gpuDeviceCount')) && gpuDeviceCount() > 0
        device = 'gpu';
    end
end
if nargin < 2
    choice = 'quick';
end
selections.quick = {@matmul, @conv, @train, @unet, @lenet};
selections.slow = {@batch_norm};
selections.full = [selections.quick, selections.slow];
if ~any(strcmp(device, {'cpu', 'gpu'})) || ~isfield(selections, choice)
    error('envbuild:usage', 'DEVICE must be cpu or gpu, and CHOICE must be quick, slow or full.');
end

context.gpu = strcmp(device, 'gpu');
context.toolbox = ~isempty(which('dlarray'));
context.name = 'the CPU';
context.tolerance = 1e-4;
if context.gpu
    gpu = gpuDevice();
    context.name = ['the ' gpu.Name];
    % From Ampere on, a GPU may round a product's inputs to ten bits.
    context.tolerance = 5e-3;
end

failures = 0;
for workload = selections.(choice)
    % A workload's name is that of its function, without any prefix or underscore.
    function_name = regexprep(func2str(workload{1}), '.*[@/]', '');
    name = strrep(function_name, '_', '');
    try
        [description, relative_error] = feval(workload{1}, context);
        fprintf('passed   %-10s %s, error %.0e\n', name, description, relative_error);
    catch problem
        fprintf('failed   %-10s %s\n', name, problem.message);
        failures = failures + 1;
    end
end
if failures > 0
    error('envbuild:failed', '%d workloads failed on %s.', failures, context.name);
end
fprintf('All passed on %s.\n', context.name);
end

% The workloads. Each returns a description and its relative error, or throws an error.

function [description, relative_error] = matmul(context)
left = random_array(1, [256 384]);
right = random_array(2, [384 128]);
description = 'single product';
output = to_device(context, left) * to_device(context, right);
relative_error = check_close(context, output, left * right);
end

function [description, relative_error] = conv(context)
images = random_array(3, [32 32 8 4]);
filters = random_array(4, [3 3 8 16]);
output_gradient = random_array(5, [32 32 16 4]);
% Both gradients are convolutions too.
swap_last_axes = @(values) permute(values, [1 2 4 3]);
flipped_filters = filters(end:-1:1, end:-1:1, :, :);
pairs = {images, filters; ...
         output_gradient, swap_last_axes(flipped_filters); ...
         swap_last_axes(images), swap_last_axes(output_gradient)};
relative_error = 0;
for row = 1:3
    device_images = to_device(context, pairs{row, 1});
    device_filters = to_device(context, pairs{row, 2});
    output = convolve(context, device_images, device_filters, 1);
    expected = reference_convolution(pairs{row, :}, 1);
    relative_error = max(relative_error, check_close(context, output, expected));
end
description = 'forward and backward';
end

function [description, relative_error] = train(context)
inputs = random_array(6, [128 16]);
targets = tanh(inputs * random_array(7, [16 4]) / 4);
problem = {inputs, targets, random_array(8, [16 32]) / 4, random_array(9, [32 4]) / 6};
expected = gradient_descent(problem{:});
on_device = cellfun(@(values) to_device(context, values), problem, 'UniformOutput', false);
relative_error = check_close(context, gradient_descent(on_device{:}), expected);
if ~(expected(end) < expected(1))
    error('envbuild:wrong', 'WrongResult: the loss did not fall');
end
description = sprintf('loss %.2f to %.2f in %d steps', expected(1), expected(end), numel(expected));
end

function [description, relative_error] = unet(context)
images = random_array(10, [512 512 1 2]);
filters = random_array(11, [3 3 1 32]) / 3;
elu = @(values) max(values, 0) + exp(min(values, 0)) - 1;
output = elu(convolve(context, to_device(context, images), to_device(context, filters), 1));
description = 'U-Net''s first layer';
relative_error = check_close(context, output, elu(reference_convolution(images, filters, 1)));
end

function [description, relative_error] = lenet(context)
arrays = {random_array(12, [28 28 1 100]), ...
          random_array(13, [5 5 1 20]) / 10, random_array(14, [5 5 20 50]) / 25, ...
          random_array(15, [500 800]) / 28, random_array(16, [10 500]) / 22};
on_device = cellfun(@(values) to_device(context, values), arrays, 'UniformOutput', false);
output = lenet_scores(@(images, filters) convolve(context, images, filters, 0), on_device{:});
description = 'a batch of 100, forward';
expected = lenet_scores(@(images, filters) reference_convolution(images, filters, 0), arrays{:});
relative_error = check_close(context, output, expected);
end

function [description, relative_error] = batch_norm(context)
% Halve the batch until it fits. It starts small on the CPU, because running out of main memory
% may make the kernel kill other programs.
first_batch = 8;
if context.gpu
    first_batch = 128;
end
batch = first_batch;
while true
    try
        relative_error = check_batch_norm(context, batch);
        break
    catch problem
        message = lower([problem.identifier ' ' problem.message]);
        memory_error = regexp(message, 'oom|out of memory|nomem|alloc|sizelimit', 'once');
        if batch == 1 || isempty(memory_error)
            rethrow(problem);
        end
        batch = batch / 2;
    end
end
description = sprintf('a batch of %d', batch);
if batch < first_batch
    description = sprintf('%s; memory ran out at %d', description, 2 * batch);
end
end

% Helper functions

function relative_error = check_batch_norm(context, batch)
image = random_array(17, [512 180 32]);
offsets = random_array(18, [1 1 32 batch]);
rows = random_array(19, [1 1 32 4]);
[scale, shift, means] = deal(rows(:, :, :, 1), rows(:, :, :, 2), rows(:, :, :, 3));
variance = rows(:, :, :, 4) .^ 2 + 0.5;
gain = scale ./ sqrt(variance + 1e-3);
images = to_device(context, image) + to_device(context, offsets);
if context.toolbox
    row = @(values) to_device(context, values(:));
    output = extractdata(batchnorm(dlarray(images, 'SSCB'), row(shift), row(scale), ...
                                   row(means), row(variance), 'Epsilon', 1e-3));
else
    centred = images - to_device(context, means);
    output = centred .* to_device(context, gain) + to_device(context, shift);
end
relative_error = 0;
for index = 1:batch
    expected = (image + offsets(:, :, :, index) - means) .* gain + shift;
    relative_error = max(relative_error, check_close(context, output(:, :, :, index), expected));
end
end

function losses = gradient_descent(inputs, targets, weights1, weights2)
% Train a network with one hidden layer, and return its mean squared error before each step.
step_count = 20;
learning_rate = 0.1;
losses = zeros(1, step_count, 'like', inputs);
for step = 1:step_count
    hidden = tanh(inputs * weights1);
    residual = hidden * weights2 - targets;
    losses(step) = mean(residual(:) .^ 2);
    output_step = residual * (2 * learning_rate / numel(residual));
    hidden_step = (output_step * weights2') .* (1 - hidden .^ 2);
    weights1 = weights1 - inputs' * hidden_step;
    weights2 = weights2 - hidden' * output_step;
end
end

function output = lenet_scores(layer, images, filters1, filters2, weights1, weights2)
% Run LeNet forward, using the function LAYER for its convolutions.
for filters = {filters1, filters2}
    images = tanh(layer(images, filters{1}));
    images = max(images(1:2:end, :, :, :), images(2:2:end, :, :, :));
    images = max(images(:, 1:2:end, :, :), images(:, 2:2:end, :, :));
end
features = reshape(images, 800, []);
output = weights2 * tanh(weights1 * features);
end

function output = convolve(context, images, filters, padding)
if context.toolbox
    output = extractdata(dlconv(dlarray(images, 'SSCB'), filters, 0, 'Padding', padding));
    return
end
images = pad_images(images, padding);
feature_maps = cell(1, size(filters, 4));
for index = 1:numel(feature_maps)
    % convn flips its kernel, and neural networks do not.
    feature_maps{index} = convn(images, filters(end:-1:1, end:-1:1, end:-1:1, index), 'valid');
end
output = cat(3, feature_maps{:});
end

function output = reference_convolution(images, filters, padding)
% Convolve by a different method: one matrix product for each position in the filters.
images = permute(pad_images(images, padding), [1 2 4 3]);
[height, width, channels, count] = size(filters);
shape = [size(images, 1) - height + 1, size(images, 2) - width + 1, size(images, 3), count];
output = 0;
for row = 1:height
    for column = 1:width
        window = images(row:row + shape(1) - 1, column:column + shape(2) - 1, :, :);
        weights = reshape(filters(row, column, :, :), channels, count);
        output = output + reshape(window, [], channels) * weights;
    end
end
output = permute(reshape(output, shape), [1 2 4 3]);
end

function output = pad_images(images, padding)
[height, width, channels, count] = size(images);
output = zeros(height + 2 * padding, width + 2 * padding, channels, count, 'like', images);
output(padding + (1:height), padding + (1:width), :, :) = images;
end

function values = random_array(seed, shape)
% Return values with a variance of 1 that single precision represents exactly. This hash is used
% instead of rand, so that the values are the same in every release and in Octave.
uniform = mod(sin((1:prod(shape)) * 12.9898 + seed * 78.233) * 43758.5453, 1);
values = reshape(double(single((uniform - 0.5) * sqrt(12))), shape);
end

function values = to_device(context, values)
values = single(values);
if context.gpu
    values = gpuArray(values);
end
end

function relative_error = check_close(context, actual, expected)
% Throw an error if a result is on the wrong device, or has the wrong size or values.
if context.gpu
    if ~isa(actual, 'gpuArray')
        error('envbuild:device', 'it fell back to the CPU');
    end
    actual = gather(actual);
end
if ~isequal(size(actual), size(expected))
    error('envbuild:wrong', 'WrongResult: the output has size %s', mat2str(size(actual)));
end
% This uses norm, because max ignores NaN.
relative_error = norm(double(actual(:)) - expected(:), Inf) / norm(expected(:), Inf);
if ~(relative_error <= context.tolerance)
    error('envbuild:wrong', 'WrongResult: the output is off by %.2g', relative_error);
end
end

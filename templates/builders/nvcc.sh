#!/bin/sh
# Usage: nvcc.sh LAYER
# Installs a layer's conda packages in /opt/nvcc, and makes /opt/nvcc/cuda a CUDA_HOME in NVIDIA's
# layout. It has this nvcc, and the headers and libraries that the framework uses.
installers=/opt/envbuild-installers
. "$installers/sources.sh"
python=$installers/python/bin/python

PYTHONPATH="$installers/packages" "$python" -B "$installers/conda.py" "$1/conda.txt" /opt/nvcc

home=/opt/nvcc/cuda target=/opt/nvcc/targets/x86_64-linux
mkdir -p "$home/bin" "$target/lib"
ln -s "$target/include" "$home/include"
ln -s "$target/lib" "$home/lib64"
ln -s /opt/nvcc/nvvm "$home/nvvm"
for tool in ptxas nvlink fatbinary ninja; do
    ln -s "/opt/nvcc/bin/$tool" "$home/bin"
done
# The host compiler brings its own C library, so Debian's headers come last.
cat >"$home/bin/nvcc" <<'END'
#!/bin/sh
case " $*" in
    *" -ccbin"* | *" --compiler-bindir"*) ;;
    *) set -- -ccbin /opt/nvcc/bin/x86_64-conda-linux-gnu-g++ \
        -Xcompiler -idirafter/usr/include,-idirafter/usr/include/x86_64-linux-gnu "$@" ;;
esac
exec /opt/nvcc/bin/nvcc "$@"
END
chmod 755 "$home/bin/nvcc"

link_if_missing() {
    if [ -e "$1" ] && [ ! -e "$2" ]; then ln -sfn "$1" "$2"; fi
}
for wheel in /opt/cuda/nvidia/* /opt/env/lib/python*/site-packages/nvidia/*; do
    for header in "$wheel"/include/*; do
        case $header in *.py | */__pycache__) continue ;; esac
        link_if_missing "$header" "$target/include/${header##*/}"
    done
    for library in "$wheel"/lib/*.so.*; do
        name=${library##*/}
        link_if_missing "$library" "$target/lib/$name"
        link_if_missing "$library" "$target/lib/${name%%.so.*}.so"
    done
done
# A framework from conda has its libraries in /opt/env. The layer has only their -dev packages.
for library in /opt/env/targets/x86_64-linux/lib/*.so.*; do
    link_if_missing "$library" "$target/lib/${library##*/}"
done
# Many build scripts look for CUDA only here.
link_if_missing "$home" /usr/local/cuda

# The same as finish_step, which finds its files only for scripts in the installers' folder.
{
    rm -rf "$scratch"
    "$python" -S "$installers/normalize_files.py"
} <"$scratch/started"

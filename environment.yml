# From the root of a clone:
#   conda env create -f environment.yml && conda activate gdsbatch && make demo BIN=$CONDA_PREFIX/bin
name: gdsbatch
channels:
  - conda-forge
dependencies:
  - python=3.12
  - numpy>=2
  - h5py>=3.12
  - scikit-image
  - pip
  # CuPy comes from pip with KvikIO, which requires that wheel, so both use one set of CUDA libraries.
  # With a CUDA 12 driver, write 12 for each 13.
  - pip:
      - cupy-cuda13x[ctk]>=14
      - kvikio-cu13>=26.10
      - .[cuda13,edf,fits]

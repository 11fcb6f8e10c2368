#!/usr/bin/env bash
# The commands behind every file in this folder. Run them here, then: python ../tables.py
set -e

paper="--protocol paper --dataset set5,set14"
ccs bench -fo paper-adaptive.json $paper --ratio all --method adaptive
ccs bench -fo paper-global.json $paper --ratio all --method global
ccs bench -fo paper-multirate.json $paper,bsds100 --ratio all --method multirate
ccs bench -fo paper-mrccsnet.json $paper,bsds100 --method mrccsnet
ccs bench -fo paper-networks.json $paper --ratio all --method csnet,rkccsnet
ccs bench -fo paper-tv.json --protocol paper --dataset set5 --ratio all --method tv
ccs bench -fo paper-bcs-spl.json --protocol paper --dataset set5 --ratio all --method bcs-spl
ccs bench -fo paper-gsr.json --protocol paper --dataset set5 --ratio 1/16 --method gsr

ccs bench -fo native-adaptive.json --dataset set5,set14 --ratio all --method adaptive
ccs bench -fo native-adaptive-set11.json --dataset set11 --ratio 1%,4%,1/16,10%,25%,30%,50% --method adaptive
ccs bench -fo native-global.json --dataset set5,set14 --ratio all --method global
ccs bench -fo native-global-set11.json --dataset set11 --ratio 1%,4%,1/16,10%,25%,30%,50% --method global
ccs bench -fo native-multirate.json --dataset set5,set14,set11 --ratio all --method multirate
ccs bench -fo native-multirate-set11.json --dataset set11 --ratio 4%,10%,30% --method multirate
ccs bench -fo native-mrccsnet.json --dataset set11 --method mrccsnet
ccs bench -fo native-networks.json --dataset set11 --ratio 1/16,1/4,1/2 --method csnet,rkccsnet
ccs bench -fo urban100.json --dataset urban100 --ratio 10% --method global,multirate,adaptive
ccs bench -fo best-global.json --dataset set11 --ratio 10%,25%,50% --method global,best --per-image
ccs bench -fo best-urban100.json --dataset urban100 --ratio 10% --method global,best --per-image
ccs bench -fo best-matrix.json --dataset set11 --ratio 10%,25% --method general,best --per-image --matrix gaussian --block 33
ccs bench -fo initial.json --dataset set11 --ratio 10%,25%,50% --method initial

matrix="--matrix gaussian --block 33 --ratio 25%"
ccs train --data bsds400 $matrix --steps 600 --out trained.safetensors
ccs bench -fo matrix-solvers.json --dataset set11 $matrix --method initial,bcs-spl,tv,gsr
ccs bench -fo matrix-trained.json --dataset set11 $matrix --method general,trained.safetensors
ccs bench -fo walsh.json --dataset set11 --matrix walsh --ratio 25% --method initial,tv

patterns="--method general --ratio 10%,25% --noise 0,6"
ccs bench -fo patterns.json --dataset set11 --matrix gsm,walsh $patterns
python - <<'END'
from pathlib import Path
from PIL import Image
from ccs_cli.images.datasets import dataset_images

for side in 128, 64:
    Path(f"set11-{side}").mkdir(exist_ok=True)
    for path in dataset_images("set11"):
        small = Image.open(path).convert("L").resize((side, side), Image.Resampling.LANCZOS)
        small.save(f"set11-{side}/{path.stem}.png")
END
ccs bench -fo patterns-small.json --dataset set11-128,set11-64 --matrix gsm,walsh,fourier $patterns
python - <<'END'
from pathlib import Path
from PIL import Image, ImageOps
from ccs_cli.images.datasets import dataset_images

Path("small-64").mkdir(exist_ok=True)
for path in [*dataset_images("set14"), *dataset_images("bsds100")[:16]]:
    small = ImageOps.fit(Image.open(path).convert("L"), (64, 64), Image.Resampling.LANCZOS)
    small.save(f"small-64/{path.stem}.png")
END
ccs bench -fo best-small.json --dataset small-64 --ratio 25% --matrix gsm,walsh --method general,best --per-image
python ../estimates.py > estimates.json

ccs bench -fo default-step-luma.json --as-file --ratio all --method multirate
ccs bench -fo default-step-luma-adaptive.json --as-file --ratio all --method adaptive
ccs bench -fo default-step-rgb.json --as-file --rgb --method adaptive,global,multirate,jpeg,webp,avif,avif-psnr
ccs bench -fo default-quality.json --rgb --quality 75 --metric ssimulacra2 --method adaptive,jpeg,webp,avif,jxl

sizes="--rgb --bpp 0.25,0.5,1"
halved="--dataset bsds100 --scale 0.5"
ccs bench -fo size-set14-adaptive.json $sizes --tune psnr --method adaptive
ccs bench -fo size-set14-adaptive-payload.json $sizes --tune psnr --method adaptive --payload-only
ccs bench -fo size-set14-file.json $sizes --method multirate
ccs bench -fo size-set14-payload.json $sizes --method multirate --payload-only
ccs bench -fo size-set14-codecs.json $sizes --method jpeg,webp,avif,avif-psnr
ccs bench -fo size-bsds100-adaptive.json $sizes $halved --tune psnr --method adaptive
ccs bench -fo size-bsds100-adaptive-payload.json $sizes $halved --tune psnr --method adaptive --payload-only
ccs bench -fo size-bsds100-file.json $sizes $halved --method multirate
ccs bench -fo size-bsds100-payload.json $sizes $halved --method multirate --payload-only
ccs bench -fo size-bsds100-codecs.json $sizes $halved --method jpeg,webp,avif,avif-psnr

eye="--rgb --bpp 0.5,1 --metric ssimulacra2 --dataset set14,cbsd68,urban100"
ccs bench -fo eye-adaptive.json $eye --method adaptive
ccs bench -fo eye-codecs.json $eye --method avif,jxl

ccs bench -fo noise.json --protocol paper --dataset set5 --noise 0,2,5,10,20 --method adaptive,global,multirate,mrccsnet

ccs bench -fo speed.json --speed
ccs compare ../coffee.png --gray --ratio 1/16 --method global,multirate,mrccsnet,tv --zoom 330,200,96,72 -fo ../global.jpg
ccs compare ../coffee.png --bpp 0.5 --metric ssimulacra2 --method adaptive,avif,webp,jpeg --zoom 400,290,96,72 -fo ../sheet.jpg
python ../camera.py
python ../overview.py

short="--data bsds400 --model mrccsnet --steps 160 --batch-size 2"
ccs train $short --out full.safetensors
ccs train $short --out block.safetensors --sensing block
ccs train $short --out no-shortcuts.safetensors --sensing no-shortcuts
ccs train $short --out no-reuse.safetensors --no-reuse
ccs bench -fo ablation-mrccsnet.json --protocol paper --method full.safetensors,block.safetensors,no-shortcuts.safetensors,no-reuse.safetensors

short="--data bsds400 --model multirate --steps 240 --batch-size 8 --crop 64 --rate 0.002"
ccs train $short --out base.safetensors
ccs train $short --out attention.safetensors --attention
ccs train $short --out no-noise.safetensors --no-noise
for sigma in 0 20; do ccs bench -fo ablation-multirate-$sigma.json --protocol paper --ratio 1/4 --noise $sigma --method base.safetensors,attention.safetensors,no-noise.safetensors; done
